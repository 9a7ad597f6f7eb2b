"""Examples, outputs and losses of every shape give the measures that NumPy gives."""

import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset

from peerfl import InputError
from peerfl.cli import display
from peerfl.report import write_report
from tests.support.rig import simulate

Example = namedtuple("Example", "left right label")


def points(seed, count=96):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))


def data_of(make):
    return lambda rank, nodes: (make(points(rank)), make(points(99, 70)))


def classes(x):
    return x[:, :3].argmax(dim=1)


def linear():
    return nn.Linear(6, 3)


def run(out, model, make, **options):
    options = {"nodes": 2, "rounds": 2, "lr": 0.3} | options
    return simulate(out, model=model, dataset=data_of(make), **options)


def trained(result, model):
    module = model().eval()
    module.load_state_dict(result.state_dict(0))
    return module.requires_grad_(False)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), linear, lambda x: TensorDataset(x, classes(x)))


class Halves(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, left, right):
        return super().forward(torch.cat([left, right], dim=1))


class Whole(Halves):
    def forward(self, both):
        return super().forward(*(both.values() if isinstance(both, dict) else both))


class OwnLoss(Halves):
    def forward(self, left, right, labels=None):
        logits = super().forward(left, right)
        return {
            "logits": logits,
            "loss": None if labels is None else F.cross_entropy(logits, labels),
        }


SHAPES = {
    "a flat tuple": (Halves, lambda a, b, y: (a, b, y)),
    "a named tuple": (Halves, Example),
    "a nested tuple": (Halves, lambda a, b, y: ((a, b), y)),
    "a nested tuple, taken whole": (Whole, lambda a, b, y: ((a, b), y)),
    "keywords": (Halves, lambda a, b, y: ({"right": b, "left": a}, y)),
    "a mapping, taken whole": (Whole, lambda a, b, y: ({"a": a, "b": b}, y)),
    "one mapping": (Halves, lambda a, b, y: {"label": y, "left": a, "right": b, "id": "text"}),
    "lists of numbers": (linear, lambda a, b, y: {"x": [*a.tolist(), *b.tolist()], "y": int(y)}),
    "a model's own loss": (OwnLoss, lambda a, b, y: {"left": a, "right": b, "labels": y}),
    "a column of labels": (linear, lambda a, b, y: (torch.cat([a, b]), y[None])),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shape_of_an_example_changes_nothing(tmp_path, plain, shape):
    model, example = SHAPES[shape]
    result = run(tmp_path, model, lambda x: list(map(example, x[:, :2], x[:, 2:], classes(x))))
    assert result.summary["honest_accuracy"] == plain.summary["honest_accuracy"] > 0.8
    torch.testing.assert_close(result.state_dict(0), plain.state_dict(0))


def test_collate_makes_the_batches(tmp_path, plain):
    def collate(texts):
        x = torch.tensor([list(map(float, text.split())) for text in texts])
        return x, classes(x)

    result = run(
        tmp_path, linear, lambda x: [" ".join(map(str, r)) for r in x.tolist()], collate=collate
    )
    torch.testing.assert_close(result.state_dict(0), plain.state_dict(0))


def test_several_targets_need_a_loss_of_their_own(tmp_path):
    def make(x):
        return [(row, (label, row[5])) for row, label in zip(x, classes(x), strict=True)]

    def both(outputs, targets):
        return F.cross_entropy(outputs[:, :3], targets[0]) + F.mse_loss(outputs[:, 3], targets[1])

    with pytest.raises(InputError, match="several targets, needs a --loss"):
        run(tmp_path / "a", lambda: nn.Linear(6, 4), make)
    result = run(tmp_path / "b", lambda: nn.Linear(6, 4), make, loss=both, lr=0.1, rule="peerguard")
    x = points(99, 70)
    expected = both(trained(result, lambda: nn.Linear(6, 4))(x), (classes(x), x[:, 5]))
    assert result.records(0)[-1]["loss"] == pytest.approx(float(expected))
    assert result.summary["honest_accuracy"] is None


@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
@pytest.mark.parametrize(
    ("ignored", "loss"), [(-100, "auto"), (2, nn.CrossEntropyLoss(ignore_index=2))]
)
def test_what_the_loss_ignores_is_not_counted(tmp_path, rule, ignored, loss):
    def labels(x):
        return classes(x).where(x[:, 5] > 0, ignored)

    result = run(tmp_path, linear, lambda x: TensorDataset(x, labels(x)), rule=rule, loss=loss)
    x = points(99, 70)
    x = x[labels(x) != ignored]
    outputs, record = trained(result, linear)(x), result.records(0)[-1]
    assert record["accuracy"] == np.mean(outputs.numpy().argmax(axis=1) == labels(x).numpy()) > 0.7
    assert record["loss"] == pytest.approx(float(F.cross_entropy(outputs, labels(x))))


class Tagger(nn.Embedding):
    def __init__(self, classes_first=False):
        super().__init__(6, 6)
        self.classes_first = classes_first

    def forward(self, tokens):
        scores = super().forward(tokens)
        return scores.transpose(1, 2) if self.classes_first else scores


def flattened(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(
    ("classes_first", "loss"),
    [(False, flattened), (False, "auto"), (True, "auto"), (True, nn.CrossEntropyLoss)],
)
def test_the_class_axis_is_found_where_shapes_cannot_tell(tmp_path, classes_first, loss):
    def make(x):
        return TensorDataset(x.argsort(dim=1), (x.argsort(dim=1) + 1) % 6)

    result = run(tmp_path, lambda: Tagger(classes_first), make, loss=loss, lr=10)
    assert result.summary["honest_accuracy"] == 1


def logistic(outputs, targets):
    """Written out, so that torch refuses no pair of shapes."""
    return (F.softplus(outputs) - outputs * targets).mean()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(("output", "target"), [((-1,), (-1, 1)), ((-1, 1), (-1,)), ((-1,), (-1,))])
@pytest.mark.parametrize("loss", ["bce", logistic, nn.BCEWithLogitsLoss, nn.BCELoss])
def test_yes_or_no_in_any_pairing(tmp_path, loss, output, target, dtype):
    class Logit(nn.Linear):
        def forward(self, x):
            logits = super().forward(x).view(output)
            return logits.sigmoid() if loss is nn.BCELoss else logits

    def make(x):
        return TensorDataset(x, (x[:, 0] > 0).to(dtype).view(target))

    result = run(tmp_path, lambda: Logit(6, 1), make, loss=loss, nodes=1, rounds=1)
    state, x = result.state_dict(0), points(99, 70).numpy()
    logits, truth = x @ state["weight"].numpy()[0] + float(state["bias"]), x[:, 0] > 0
    assert result.summary["honest_accuracy"] == np.mean((logits > 0) == truth) > 0.7
    expected = np.mean(np.logaddexp(0, logits) - logits * truth)
    assert result.summary["honest_loss"] == pytest.approx(expected, rel=1e-5)


def test_outputs_that_are_shaped_like_class_scores_need_not_be(tmp_path):
    def gaussian(outputs, counts):
        mean, log_variance = outputs.unbind(dim=1)
        return (log_variance + (counts - mean).square() / log_variance.exp()).mean()

    def make(x):
        return TensorDataset(x, (3 + x[:, 0]).clamp(min=0).long())

    summary = run(tmp_path, lambda: nn.Linear(6, 2), make, loss=gaussian, lr=0.001).summary
    assert summary["honest_accuracy"] is None


def test_a_users_squared_error_does_not_broadcast_and_has_no_accuracy(tmp_path):
    options = {"loss": lambda o, t: (o - t).square().mean(), "lr": 0.1, "rounds": 8}
    summary = run(
        tmp_path, lambda: nn.Linear(6, 1), lambda x: TensorDataset(x, x[:, 0]), **options
    ).summary
    assert summary["honest_loss"] < 0.05
    assert summary["honest_accuracy"] is None


@pytest.mark.parametrize(
    ("outputs", "loss", "message"),
    [
        (1, "auto", "means yes or no, but a target is 2"),
        (1, "cross-entropy", "cannot compare"),
        (3, "mse", "cannot compare"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(tmp_path, outputs, loss, message):
    with pytest.raises(InputError, match=message):
        run(
            tmp_path,
            lambda: nn.Linear(6, outputs),
            lambda x: TensorDataset(x, classes(x)),
            loss=loss,
        )


def observed():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), linear())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


class Complex(nn.Module):
    """Only the imaginary parts matter."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(6, 3, dtype=torch.complex64))

    def forward(self, x):
        return x @ self.weight.imag


MADE_BY_TORCH = {
    "observed": observed,
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.BatchNorm1d(6), linear())),
    "traced": lambda: torch.jit.trace(linear(), points(0)),
    "parallel": lambda: nn.DataParallel(linear()),
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "complex": Complex,
    "compiled": lambda: torch.compile(linear(), backend="eager"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "compiled")) for n in MADE_BY_TORCH]
)
def test_modules_that_torch_makes_train_mix_and_resume(tmp_path, name):
    def make(x):
        return TensorDataset(x, classes(x))

    with warnings.catch_warnings(action="ignore"):
        first = run(tmp_path, MADE_BY_TORCH[name], make, rule="peerguard")
        before = first.state_dict(0)
        (tmp_path / "node-0" / "checkpoint-2.safetensors").unlink()
        (tmp_path / "node-0" / "model.safetensors").unlink()
        again = run(tmp_path, MADE_BY_TORCH[name], make, rule="peerguard", resume=True)
    assert again.summary["honest_accuracy"] > 0.75
    assert again.summary["honest_accepted_rate"] > 0
    torch.testing.assert_close(again.state_dict(0), before, rtol=0, atol=0)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(1, 6)
            yield x[0], classes(x)[0]


class Short(IterableDataset):
    def __iter__(self):
        return zip(points(99, 70), classes(points(99, 70)), strict=True)


@pytest.mark.parametrize("stream", [Endless, Short])
def test_data_without_a_length_trains_for_a_number_of_steps(tmp_path, stream):
    options = {"model": linear, "dataset": lambda rank, nodes: (stream(), Short()), "lr": 0.3}
    with pytest.raises(InputError, match="give --local-steps"):
        simulate(tmp_path / "refused", **options)
    options |= {"local_steps": 9, "rule": "peerguard", "nodes": 2, "horizon": 3}
    whole = simulate(tmp_path / "whole", **options)
    assert whole.summary["honest_accuracy"] > 0.85
    simulate(tmp_path / "cut", **options | {"rounds": 2})
    resumed = simulate(tmp_path / "cut", resume=True, **options)
    torch.testing.assert_close(resumed.state_dict(1), whole.state_dict(1), rtol=0, atol=0)


def test_metrics_see_the_whole_test_set_and_reach_every_output(tmp_path):
    def metrics(outputs, targets):
        return {"rows": len(targets), "<top>": outputs.max()}

    result = run(tmp_path, linear, lambda x: TensorDataset(x, classes(x)), metrics=metrics)
    expected = {
        "rows": 70,
        "<top>": pytest.approx(float(trained(result, linear)(points(99, 70)).max())),
    }
    assert result.records(0)[-1]["metrics"] == expected == result.summary["metrics"]
    page = write_report(tmp_path).read_text()
    assert "&lt;top&gt; by round" in page and "<top>" not in page
    assert "rows 70" in "".join(display._closing_lines(result.summary, known=True))


def test_a_metric_must_be_one_number(tmp_path):
    with pytest.raises(InputError, match="each must be one number"):
        run(
            tmp_path / "run",
            linear,
            lambda x: TensorDataset(x, classes(x)),
            metrics=lambda o, t: {"each": o},
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("given", "largest"), [({}, 8), ({"eval_batch_size": 48}, 48)])
def test_the_judge_takes_no_larger_batch_than_training_unless_told(tmp_path, given, largest):
    sizes = set()

    def model():
        module = linear()
        module.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
        return module

    options = {"rule": "peerguard", "attack": "ascent", "byzantine": 0.5, "batch_size": 8}
    run(tmp_path, model, lambda x: TensorDataset(x, classes(x)), **options, **given)
    assert max(sizes) == largest
