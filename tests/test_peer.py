"""peerfl.Peer in a user's own loop, and the examples."""

import re
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import peerfl
from tests.support.harness import FORKS, ROOT, flags, free_port, summary

EXAMPLES = ROOT / "examples"
RESNET = {"model": f"{EXAMPLES}/own_model.py:model", "dataset": f"{EXAMPLES}/own_model.py:data"}
THREAT = {"attack": "gaussian", "byzantine": 0.25}


def _report(results, loop, rank, options):
    torch.set_num_threads(1)
    try:
        results.put((rank, loop(rank, options)))
    except Exception as error:
        results.put((rank, error))


def together(bench, loop, nodes, **options):
    """Runs a loop in a process for each rank, and returns what each returned or raised."""
    bench.plan(nodes)
    results = bench.queue()
    for rank in range(nodes):
        place = {"peers": bench.options["peers"], "rank": rank}
        arguments = (results, loop, rank, options | place)
        bench.nodes[rank] = FORKS.Process(target=_report, args=arguments)
        bench.nodes[rank].start()
    found = dict(results.get(timeout=120) for _ in range(nodes))
    assert set(bench.finish().values()) == {0}
    return [found[rank] for rank in range(nodes)]


def _set_and_mix(rank, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))
    if rank:
        model.to(memory_format=torch.channels_last)
    weight = model[0].weight
    storage, optimizer = weight.data_ptr(), torch.optim.SGD(model.parameters(), lr=1)
    with peerfl.Peer(model, rounds=1, **options) as peer:
        for _ in peer.rounds():
            weight.data.copy_(torch.arange(16.0).view(2, 2, 2, 2) + 2 * rank)
            model[1].running_mean.fill_(rank)
            model[1].num_batches_tracked.fill_(10 * rank)
            record = peer.mix(accuracy=0.5)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert model[0].weight is weight and weight.data_ptr() == storage
    statistics = model[1].running_mean.tolist(), int(model[1].num_batches_tracked)
    return record["mixed"], weight.flatten().tolist(), *statistics


def test_mix_works_in_place_whatever_the_layout(bench):
    results = together(bench, _set_and_mix, 2, out=bench.out)
    stepped = list(range(16))  # the mean, less one step of the user's optimizer
    assert results == [([1], stepped, [0.5, 0.5], 0), ([0], stepped, [0.5, 0.5], 10)]
    assert summary(bench.out)["honest_accuracy"] == 0.5
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))
    model.load_state_dict(load_file(bench.out / "node-1" / "model.safetensors"))


def _unseeded(rank, options):
    torch.manual_seed(0)
    model = nn.Linear(50, 2)
    model.bias.requires_grad_(options.pop("trainable")).data += rank / 10
    with peerfl.Peer(model, rounds=1, **options) as peer:
        return peer.mix()["mixed"]


@pytest.mark.parametrize(("trainable", "named"), [(True, "initial"), (False, "frozen")])
def test_other_weights_are_refused_unless_they_train_from_independent_starts(
    bench, trainable, named
):
    for error in together(bench, _unseeded, 2, trainable=trainable):
        assert isinstance(error, peerfl.InputError)
        assert f"{named} weights" in str(error) and "manual_seed" in str(error)
    independent = together(bench, _unseeded, 2, trainable=trainable, init="independent")
    if trainable:
        assert independent == [[1], [0]]
    else:  # which never train, so no mixing would bring them together
        assert all("frozen weights" in str(error) for error in independent)


def _regress(rank, options):
    model = nn.Linear(16, 1, bias=False)
    nn.init.zeros_(model.weight)
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(rank))

    def score(module):
        return (module(inputs)[:, 0] - inputs.sum(dim=1)).square().mean()

    with peerfl.Peer(model, rounds=30, score=score, **options) as peer:
        mixed = set()
        for _ in peer.rounds():
            (gradient,) = torch.autograd.grad(score(model), model.weight)
            model.weight.data -= 0.1 * gradient
            mixed.update(peer.mix()["mixed"])
    return float((model.weight.data - 1).abs().max()), mixed


def test_peerguard_defends_a_regression_with_the_users_score(bench):
    threat = {"attack": "shrink", "byzantine": 0.25, "attack_scale": 0.5}
    (attacker,) = peerfl.Config(nodes=4, **threat).attackers
    errors = {}
    for rule in ("peerguard", "sketchguard"):
        results = together(bench, _regress, 4, rule=rule, **threat)
        del results[attacker]
        assert all(mixed - {attacker} for _, mixed in results)
        errors[rule] = max(error for error, _ in results)
    assert errors["peerguard"] < 0.1 < errors["sketchguard"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "peerguard"}, "needs score="),
        ({"restarts": 1}, "cannot resume or restart"),
        ({"attack": "label-flip", "byzantine": 0.5}, "poisons data"),
        ({"topolgy": "ring"}, "did you mean 'topology'"),
    ],
)
def test_what_a_peer_cannot_do_is_refused(bench, options, message):
    bench.plan(2)
    with pytest.raises(peerfl.InputError, match=message):
        peerfl.Peer(nn.Linear(2, 2), peers=bench.options["peers"], rank=0, **options)


def test_the_resnet_stands_an_attacker_through_the_model_option(bench):
    bench.plan(4, **RESNET, **THREAT, eval_every=99, rule=peerfl.Config(**RESNET).rule)
    bench.start()
    assert set(bench.finish().values()) == {0}
    # A simulation gives what real nodes would, as test_run.py shows.
    calm = peerfl.simulate(
        **RESNET, nodes=4, threads=1, eval_every=99, out=bench.folder / "calm"
    ).summary
    assert calm["honest_accuracy"] > 0.8
    assert summary(bench.out)["honest_accuracy"] == pytest.approx(calm["honest_accuracy"], abs=0.02)


def _run_script(arguments):
    torch.set_num_threads(1)  # as torchrun does
    sys.argv, sys.path[0] = arguments, str(EXAMPLES)
    runpy.run_path(arguments[0], run_name="__main__")


def run_example(bench, name, nodes, *arguments):
    """Forks a script's processes in torchrun's environment, and returns what they printed."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world |= {"WORLD_SIZE": str(nodes), "LOCAL_WORLD_SIZE": str(nodes)}
    for rank in range(nodes):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        (bench.folder / f"log-{rank}").write_text("")
        bench.fork(rank, [str(EXAMPLES / name), *arguments], world | place, program=_run_script)
    assert set(bench.finish().values()) == {0}
    return "".join(map(bench.log, range(nodes)))


def test_the_resnet_stands_an_attacker_in_the_users_loop(bench):
    """test_hf.py runs a script under torchrun itself."""

    def accuracy(**options):
        output = run_example(bench, "own_loop.py", 4, *flags(**options))
        found = re.findall(r"accuracy ([\d.]+)", output)
        assert len(found) == 4
        return sum(map(float, found)) / 4

    calm = accuracy()
    assert calm > 0.8
    assert accuracy(**THREAT, out=bench.out) == pytest.approx(calm, abs=0.02)
    assert summary(bench.out)["byzantine_accepted_rate"] == 0


@pytest.mark.slow
def test_the_example_rule_beats_fedavg_under_the_example_attack(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "own_rule.py"), run_name="__main__")
    output = capsys.readouterr().out
    accuracy = {name: float(value) for name, value in re.findall(r"(\w+): ([\d.]+)\n", output)}
    assert accuracy["NearestHalf"] > 0.7 > accuracy["fedavg"]


def _train_and_agree(rank, options):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    with peerfl.Peer(
        model, rounds=2, settle="auto", rule="sketchguard", alpha=0.7, **options
    ) as peer:
        for _ in peer.rounds():
            model.weight.data += 0.01 * (1 + rank)
            peer.mix()
    return model.weight.tolist(), peer.agreement


def test_the_last_mix_settles_and_agrees(bench):
    first, second = together(bench, _train_and_agree, 2)
    assert first == second and [each["nodes"] for each in first[1]["models"]] == [[0, 1]]
