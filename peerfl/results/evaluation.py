"""evaluation.json: a node's final model on its test rows, beside the trivial baseline."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from peerfl.config import Config
from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.results.totals import mean
from peerfl.support.files import write_atomically
from peerfl.support.text import printable

FILE = "evaluation.json"
LABELS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "average_precision": "average precision",
    "brier": "Brier score",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}
MOST_NAMED = 3  # classes in a sentence
FEW = 5  # test rows of a class, below which one row moves an AUC far
RARE = 1 / 3  # of the test rows, for one of two classes
Figures = dict[str, float | None]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]
Figure = Annotated[float, Field(gt=-1e300, lt=1e300)]  # so that a sum over nodes is finite


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ClassFigures(_Finite):
    name: str
    test_rows: Count
    predicted: Count
    recall: Share | None
    precision: Share | None
    auc: Share | None
    average_precision: Share | None


class CalibrationBin(_Finite):
    rows: Count
    predicted: Share
    observed: Share


class Evaluation(_Finite):
    """A regression has only the figures and the baseline."""

    format: int = Field(default=FORMAT, le=FORMAT)
    round: Count
    test_rows: Count
    figures: dict[str, Figure | None]
    baseline: dict[str, Figure | None]
    baseline_class: str | None = None  # the commonest in the training rows
    positive: str | None = None  # of two classes
    classes: list[ClassFigures] = []
    confusion: list[tuple[Count, Count, Count]] = []  # actual, predicted, rows; without the zeros
    roc: list[tuple[Share, Share]] = []  # false and true positive rates
    calibration: list[CalibrationBin] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.figures.keys() == self.baseline.keys() <= LABELS.keys():
            raise ValueError("unknown figures")
        if any(max(cell[:2]) >= len(self.classes) for cell in self.confusion):
            raise ValueError("unknown classes")
        return self

    @property
    def only_prediction(self) -> str | None:
        """The class that every test row is given, if there is one."""
        return _only([each.name for each in self.classes if each.predicted])

    @property
    def only_test_class(self) -> str | None:
        return _only([each.name for each in self.classes if each.test_rows])

    def keep(self, folder: NodeFolder) -> None:
        write_atomically(folder.path / FILE, self.model_dump_json() + "\n")


Evaluations = Mapping[int, Evaluation]  # by rank


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def evaluation_of(folder: NodeFolder, config: Config) -> Evaluation | None:
    """None if the file is missing or damaged, or is of a model from before an extension."""
    try:
        found = Evaluation.model_validate_json((folder.path / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return found if folder.finished and found.round == config.total_rounds - 1 else None


def evaluations_in(out: Path, config: Config) -> dict[int, Evaluation]:
    """Those of the honest nodes that finished."""
    honest = (each for each in NodeFolder.all_in(out) if each.rank not in config.attackers)
    return {each.rank: found for each in honest if (found := evaluation_of(each, config))}


def overview(evaluations: Evaluations) -> dict[str, Any] | None:
    """The summary's entry. A mean is over the nodes at which the figure is defined."""
    if not evaluations:
        return None
    found, items = list(evaluations.values()), evaluations.items()
    names = [name for name in LABELS if name in found[0].figures]
    return {
        "nodes": list(evaluations),
        "test_rows": [each.test_rows for each in found],
        "positive": found[0].positive,
        "figures": {name: mean(each.figures.get(name) for each in found) for name in names},
        "baseline": {name: mean(each.baseline.get(name) for each in found) for name in names},
        "defined_at": {
            name: sum(each.figures.get(name) is not None for each in found) for name in names
        },
        "predicts_one_class": [rank for rank, each in items if each.only_prediction is not None],
        "tested_on_one_class": [rank for rank, each in items if each.only_test_class is not None],
    }


def describe_figure(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    if name.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:.4g}" if name in ("rmse", "mae") else f"{round(value, 3) + 0:.3f}"


def describe_rows(counts: Collection[int]) -> str:
    low, high = min(counts), max(counts)
    span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    return f"{span} test row{'s' * (high != 1)}{' a node' * (len(counts) > 1)}"


def flaws(evaluation: Evaluation) -> Iterator[str]:
    """What makes the figures misleading."""
    if (name := evaluation.only_prediction) is not None:
        yield f"the model predicts one class only, {_listed([name])}, for every test row"
    if (name := evaluation.only_test_class) is not None:
        yield (
            f"the test rows hold one class only, {_listed([name])}, "
            "so accuracy does not show whether the model tells classes apart"
        )
    counts = [each.test_rows for each in evaluation.classes]
    if len(counts) == 2 and 0 < min(counts) < FEW:
        yield f"a class has under {FEW} test rows, so the figures are rough"


def cautions(evaluations: Evaluations, named: Callable[[Iterable[int]], str]) -> list[str]:
    """Each flaw once, with the nodes that have it. Then the classes that no node finds."""
    ranks = defaultdict(list)
    for rank, evaluation in evaluations.items():
        for flaw in flaws(evaluation):
            ranks[flaw].append(rank)
    found = [f"on {named(ranks[flaw])}, {flaw}" for flaw in ranks]
    # Over all nodes, since one node's few rows of a class are often all missed by chance.
    classes = [each for evaluation in evaluations.values() for each in evaluation.classes]
    recalled = {each.name for each in classes if each.recall}
    missed = {each.name: None for each in classes if each.test_rows and each.name not in recalled}
    if missed:
        found.append(f"the model finds none of the test rows of class {_listed(list(missed))}")
    return found + list(_common_positive(evaluations))


def _common_positive(evaluations: Evaluations) -> Iterator[str]:
    """The positive class is the schema's second, since sites may differ in which is the rarer."""
    pairs = [each.classes for each in evaluations.values() if len(each.classes) == 2]
    if not (pairs := [pair for pair in pairs if all(each.test_rows for each in pair)]):
        return
    share = fmean(first.test_rows / (first.test_rows + second.test_rows) for first, second in pairs)
    if share < RARE:
        rare, common = (_listed([each.name]) for each in pairs[0])
        value = describe_figure(
            "average_precision", mean(each.average_precision for each, _ in pairs)
        )
        yield (
            f"the average precision is that of the commoner class, {common}; that of {rare} is "
            f"{value}, baseline {share:.3f} (the second of --classes is the positive one)"
        )


def _listed(names: list[str]) -> str:
    shown = ", ".join(f'"{printable(name)}"' for name in names[:MOST_NAMED])
    return shown + (f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else "")
