"""Whom `--anti-backdoor` suspected, and the patterns that it found."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from peerfl.report.figures import ATTACKER, embed, new_axes
from peerfl.results.folder import NodeFolder
from peerfl.results.record import Record, entries

log = logging.getLogger("peerfl")
MOST_DRAWN = 6
MOST_BARS = 100


@dataclass
class Suspect:
    rank: int
    examined: int = 0
    first_round: float = math.inf
    classes: Counter[int] = field(default_factory=Counter)  # refusals
    refused_by: set[int] = field(default_factory=set)

    @property
    def refused(self) -> int:
        return self.classes.total()


class Drawing(NamedTuple):
    target: int
    node: int
    refusals: int
    image: str


class Suspicions:
    def __init__(self) -> None:
        self.examined: dict[int, Suspect] = {}

    def add(self, rank: int, record: Record) -> None:
        for j, entry in entries(record).items():
            if "suspicion" in entry:
                suspect = self.examined.setdefault(j, Suspect(j))
                suspect.examined += 1
                if "class" in entry:
                    suspect.classes[entry["class"]] += 1
                    suspect.refused_by.add(rank)
                    suspect.first_round = min(suspect.first_round, record["round"])

    def suspects(self) -> list[Suspect]:
        """The neighbours that were refused, the most often first."""
        refused = [each for each in self.examined.values() if each.refused]
        return sorted(refused, key=lambda each: (-each.refused / each.examined, each.rank))

    def drawings(self, out: Path) -> list[Drawing]:
        """For the classes with the most refusals, the pattern with the strongest evidence."""
        refusals: Counter[int] = sum((each.classes for each in self.suspects()), Counter())
        worst = dict(refusals.most_common(MOST_DRAWN))
        strongest: dict[int, tuple[float, int, np.ndarray]] = {}
        for folder in NodeFolder.all_in(out):
            found = _read(folder.patterns)
            for target in (each for each in worst if str(each) in found):
                evidence, pattern = found[str(target)]
                entry = evidence, folder.rank, pattern.astype(float)
                strongest[target] = max(entry, strongest.get(target, entry), key=itemgetter(0))
        return [
            Drawing(target, strongest[target][1], refusals, embed(draw(strongest[target][2])))
            for target, refusals in worst.items()
            if target in strongest
        ]


def _read(path: Path) -> dict[str, tuple[float, np.ndarray]]:
    """Each pattern and its evidence, by class. The file may come from another site."""
    try:
        found = safetensors.numpy.load_file(path) if path.exists() else {}
        names = (key.removeprefix("pattern/") for key in found if key.startswith("pattern/"))
        pairs = {n: (float(found[f"evidence/{n}"].item()), found[f"pattern/{n}"]) for n in names}
        if all(each.size and np.isfinite(each).all() for each in found.values()):
            return pairs
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    log.warning(f"{path} is damaged, so its patterns are not drawn")
    return {}


def draw(pattern: np.ndarray) -> Axes:
    """An image, with each pixel's strongest channel; or for a vector, a value for each feature."""
    axes, pattern = new_axes(3.0, 2.4), np.atleast_1d(pattern.squeeze())
    axes.grid(False)
    while pattern.ndim > 2:
        axis = int(np.argmin(pattern.shape))
        strongest = np.abs(pattern).argmax(axis=axis, keepdims=True)
        pattern = np.take_along_axis(pattern, strongest, axis).squeeze(axis)
    if pattern.ndim == 2:
        reach = np.abs(pattern).max()
        image = axes.imshow(pattern, "RdBu_r", vmin=-reach, vmax=reach, interpolation="none")
        axes.set_aspect("equal" if max(pattern.shape) <= 4 * min(pattern.shape) else "auto")
        axes.figure.colorbar(image, ax=axes)
    elif len(pattern) <= MOST_BARS:
        axes.bar(range(len(pattern)), pattern, color=ATTACKER)
    else:
        axes.plot(pattern, color=ATTACKER, linewidth=0.6)
    axes.set_xlabel("feature" if pattern.ndim == 1 else "")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return axes
