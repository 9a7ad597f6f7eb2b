"""Models and data written with no knowledge of peerfl, through --model and --dataset."""

import re

import pytest
import torch
from torch import nn

from peerfl import Config, InputError
from peerfl.jobs import make_job
from tests.support import user_code
from tests.support.rig import Network, plug, simulate

# With the count of numbers that travel.
MODELS = {
    "perceptron": 676,
    "batch_norm": 188 + 16,
    "tied": 256 + 16 + 16 + 68,
    "frozen": 260,
    "float16": 676,
    "bfloat16": 188 + 16,
    "float64": 676,
    "channels_last": 444 + 16,
    "zeros": 68,
    "masked": 68,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_under_attack_and_loads_back(tmp_path, name):
    options = {"attack": "gaussian", "byzantine": 0.34, "local_epochs": 4, "lr": 0.05}
    result = simulate(tmp_path, model=plug(name), **options)
    summary = result.summary
    assert summary["worst_honest_accuracy"] > 0.9
    assert (summary["honest_accepted_rate"], summary["byzantine_accepted_rate"]) == (1, 0)

    rank = min(set(range(3)) - set(summary["byzantine_nodes"]))
    record = result.records(rank)[-1]
    assert record["bytes_received"] == 4 * (2 * (2 + 1000 + 2) + MODELS[name])
    model = getattr(user_code, name)().eval()
    model.load_state_dict(result.state_dict(rank))
    inputs, labels = user_code.blobs(rank, 3)[1].tensors
    outputs = model(inputs.to(next(model.parameters()).dtype)).float()
    assert nn.functional.cross_entropy(outputs, labels).item() == pytest.approx(record["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_under_peerguard_it_trains_and_ends_as_one_model(tmp_path, name):
    options = {"attack": "gaussian", "byzantine": 0.34, "local_epochs": 4, "lr": 0.05}
    summary = simulate(tmp_path, model=plug(name), rule="peerguard", **options).summary
    assert summary["worst_honest_accuracy"] > 0.9 and summary["byzantine_accepted_rate"] == 0
    assert (summary["status"], len(summary["models"])) == ("complete", 1)


@pytest.mark.parametrize("name", ["batch_norm", "tied", "float16", "bfloat16", "channels_last"])
def test_the_mix_reaches_every_tensor(tmp_path, name):
    """Two nodes that meet halfway end with one model."""
    result = simulate(tmp_path, model=plug(name), nodes=2, rounds=2)
    torch.testing.assert_close(result.state_dict(0), result.state_dict(1))


def test_frozen_weights_stay_as_they_were_and_out_of_checkpoints(tmp_path):
    result = simulate(tmp_path, model=plug("frozen"), rounds=1)
    start = make_job(Config(model=plug("frozen"))).model(0).state_dict()
    assert torch.equal(result.state_dict(1)["0.weight"], start["0.weight"])
    assert b"0.weight" not in (tmp_path / "node-1" / "checkpoint-1.safetensors").read_bytes()


def mix_norms(mean, variance):
    """Our BatchNorm, with mean 0 and variance 4, after a round with a neighbour's."""
    ours, theirs = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    ours.running_var.fill_(4)
    theirs.running_mean.fill_(mean)
    theirs.running_var.fill_(variance)
    theirs.num_batches_tracked.fill_(99)
    network = Network([ours, theirs]).play()
    assert ours.num_batches_tracked == 0
    return ours.running_mean[0].item(), ours.running_var[0].item(), network.reason(0, 1)


@pytest.mark.parametrize(
    ("mean", "variance", "expected"),
    [
        (1, 6, (0.5, 5, "passed")),
        (1e30, 1e30, (3 * 2 / 2, (4 + 16) / 2, "passed")),
        (-1e30, 0, (-3 * 2 / 2, (4 + 1) / 2, "passed")),
        (1, -1, (0, 4, "negative variance")),
    ],
)
def test_a_neighbours_statistics_are_mixed_within_limits(mean, variance, expected):
    assert mix_norms(mean, variance) == expected


def test_non_finite_statistics_are_dropped():
    layers = [nn.BatchNorm1d(2) for _ in range(2)]
    network = Network(layers)
    layers[1].running_mean[0] = torch.nan
    assert network.play().reason(0, 1) == "non-finite model"


def test_large_statistics_do_not_widen_the_radius():
    layers = [nn.BatchNorm1d(2) for _ in range(2)]
    for layer in layers:
        layer.running_var.fill_(1e6)
    nn.init.constant_(layers[1].weight, 4)
    assert Network(layers).play().mixed(0) == []


@pytest.mark.parametrize("rule", ["krum", "sketch-krum"])
def test_krums_winner_brings_its_statistics(rule):
    layers = [nn.BatchNorm1d(2) for _ in range(3)]
    nn.init.constant_(layers[0].weight, 5)
    layers[1].running_var.fill_(3)
    assert Network(layers, rule=rule).play().mixed(0) == [1]
    assert layers[0].running_var.tolist() == [3, 3]


@pytest.mark.parametrize(("theirs", "expected"), [(2.0, 1.5), (50.0, 1.0)])
def test_another_buffer_has_a_radius_of_its_own(theirs, expected):
    layers = [nn.BatchNorm1d(2) for _ in range(2)]
    for layer, value in zip(layers, (1.0, theirs), strict=True):
        layer.register_buffer("scale", torch.tensor(value))
    network = Network(layers)
    network.members[0].replica.trained_buffers.add("scale")
    assert network.play().mixed(0) == [1]
    assert layers[0].scale == expected


def test_models_that_are_still_all_zeros_accept_each_other_only():
    assert Network([[0, 0], [0, 0], [0, 1e-3]]).play().mixed(0) == [1]


@pytest.mark.parametrize("rule", ["sketchguard", "ubar"])
def test_regression(tmp_path, rule):
    options = {"dataset": plug("line"), "model": plug("scalar"), "lr": 0.05, "rounds": 12}
    result = simulate(tmp_path, rule=rule, attack="gaussian", byzantine=0.34, **options)
    assert result.summary["honest_accuracy"] is None
    assert result.summary["honest_loss"] < 0.1
    weights = result.state_dict(0)["weight"][0]
    torch.testing.assert_close(weights, user_code.SLOPES, atol=0.2, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "loss": "torch.nn:MultiMarginLoss"},
        {"optimizer": "torch.optim:RMSprop", "loss": "torch.nn.functional:cross_entropy"},
        {"loss": "bce", "dataset": plug("two_blobs"), "model": plug("scalar"), "lr": 0.2},
    ],
)
def test_a_chosen_optimizer_and_loss(tmp_path, options):
    assert simulate(tmp_path, **options).summary["honest_accuracy"] > 0.9


def test_divergence_is_reported_once_and_undone(tmp_path, caplog):
    result = simulate(tmp_path, lr=1e30, nodes=2, sketch_size=500)
    assert caplog.text.count("node 0: its own training diverged in round 0") == 1
    assert caplog.text.count("diverged") == 2 and caplog.text.count("try --lr") == 1
    assert result.summary["diverged_nodes"] == [0, 1]
    start = make_job(Config(model=plug("perceptron"))).model(0).state_dict()
    torch.testing.assert_close(result.state_dict(0), start)


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("model", "percepton", "unknown name 'percepton'; did you mean 'perceptron'?"),
        ("model", "not_a_module", "must return an nn.Module, not dict"),
        ("model", "all_frozen", "the model has no trainable parameters"),
        ("model", "lazy", "the model has lazy layers"),
        ("model", "wrong_width", "passing one batch through the model failed"),
        ("dataset", "one_dataset", "must return (train, test)"),
        ("dataset", "no_test_data", "gave node 0 no test data"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(tmp_path, option, name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        simulate(tmp_path / "run", **{option: plug(name)})
    assert not (tmp_path / "run").exists()


def test_an_exception_shows_the_users_frames_alone(tmp_path):
    with pytest.raises(InputError, match="KeyError: 'my own mistake'") as raised:
        simulate(tmp_path, model=plug("raises"))
    assert re.findall(r'File ".*/(.*)", line', str(raised.value)) == ["user_code.py"]
