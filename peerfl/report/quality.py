"""The final models' figures, confusion matrices, and ROC and calibration plots."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.axes import Axes

from peerfl.report.cast import Cast
from peerfl.report.figures import HONEST, MUTED, PALETTE, embed, new_axes
from peerfl.results.evaluation import Evaluation, Evaluations

MOST_IN_MATRIX = 30  # classes
MOST_LISTED = 200  # classes
MOST_DETAILED = 30  # sites with a matrix of their own
Points = list[tuple[float, float]]


class ClassRow(NamedTuple):
    name: str
    test_rows: int
    recall: float | None
    precision: float | None
    baseline_recall: float | None
    baseline_precision: float | None


class Confusion:
    """The test rows of one site, or of several together, by actual and predicted class."""

    def __init__(self, evaluations: Iterable[Evaluation]) -> None:
        self._cells: Counter[tuple[str, str]] = Counter()
        self._actual: Counter[str] = Counter()
        self._predicted: Counter[str] = Counter()
        self._guessed: Counter[str | None] = Counter()  # by the baseline
        self._guessed_right: Counter[str] = Counter()
        for evaluation in evaluations:
            classes, guess = evaluation.classes, evaluation.baseline_class
            self._guessed[guess] += evaluation.test_rows
            for each in classes:
                self._actual[each.name] += each.test_rows
                self._predicted[each.name] += each.predicted
                self._guessed_right[each.name] += each.test_rows * (each.name == guess)
            for actual, predicted, rows in evaluation.confusion:
                self._cells[classes[actual].name, classes[predicted].name] += rows
        self.classes = len(self._actual)

    def _commonest(self, most: int) -> list[str]:
        """In the schema's order."""
        chosen = dict(self._actual.most_common(most))
        return [name for name in self._actual if name in chosen]

    def rows(self) -> list[ClassRow]:
        return [self._row(name) for name in self._commonest(MOST_LISTED)]

    def _row(self, name: str) -> ClassRow:
        actual, right, lucky = (
            self._actual[name],
            self._cells[name, name],
            self._guessed_right[name],
        )
        pairs = (right, actual), (right, self._predicted[name])
        guesses = (lucky, actual), (lucky, self._guessed[name])
        return ClassRow(name, actual, *(a / b if b else None for a, b in (*pairs, *guesses)))

    def matrix(self) -> tuple[list[str], list[list[int]]]:
        """The classes' names and the counts. The rarest of many classes share the last place."""
        names = self._commonest(MOST_IN_MATRIX)
        place, last = {name: i for i, name in enumerate(names)}, len(names)
        names += [f"({self.classes - last} others)"] * (self.classes > last)
        counts = [[0] * len(names) for _ in names]
        for (actual, predicted), rows in self._cells.items():
            counts[place.get(actual, last)][place.get(predicted, last)] += rows
        return names, counts


@dataclass
class Quality:
    """What quality.html shows. Make it within `style()`."""

    sites: Evaluations
    together: Confusion
    each: dict[int, Confusion]
    roc: str | None
    calibration: str | None

    @classmethod
    def of(cls, sites: Evaluations, cast: Cast) -> "Quality":
        detailed = sites if 1 < len(sites) <= MOST_DETAILED else {}
        rocs = {rank: each.roc for rank, each in sites.items()}
        bins = {
            rank: [(point.predicted, point.observed) for point in each.calibration]
            for rank, each in sites.items()
        }
        return cls(
            sites,
            Confusion(sites.values()),
            {rank: Confusion([each]) for rank, each in detailed.items()},
            _plot(rocs, cast, "false positive rate", "true positive rate", marker=""),
            _plot(bins, cast, "predicted probability", "observed share", marker="o"),
        )


def _plot(curves: dict[int, Points], cast: Cast, x: str, y: str, marker: str) -> str | None:
    """A line for each site, and the diagonal. Too many sites for a legend share one colour."""
    if not any(curves.values()):
        return None
    axes, is_few = _unit_square(x, y), len(curves) <= len(PALETTE)
    lines, labels = [], []
    for i, (rank, points) in enumerate(curves.items()):
        if points:
            colour, alpha = (PALETTE[i], 1) if is_few else (HONEST, 0.35)
            lines += axes.plot(*zip(*points, strict=True), color=colour, alpha=alpha, marker=marker)
            labels.append(cast.tag(rank) if rank in cast.names else cast.name(rank))
    if not is_few:
        lines, labels = lines[:1], [f"each of {len(lines)} sites"]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return embed(axes)


def _unit_square(x: str, y: str) -> Axes:
    axes = new_axes(5.4, 3.7)
    axes.plot([0, 1], [0, 1], color=MUTED, linewidth=1, linestyle="dashed")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x, ylabel=y)
    return axes
