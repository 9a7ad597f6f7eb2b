"""alone.json: a site's final model beside the same job trained alone. No torch is imported."""

import math
import shlex
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.results.record import STRICT
from peerfl.support.files import write_atomically

Name = Literal["accuracy", "auc", "loss", "rmse", "mae"]
HIGHER_IS_BETTER = ("accuracy", "auc")
Verdict = Literal["helped", "harmed", "mixed", "unclear", "diverged", "skipped", "unfinished"]
WORDS: dict[Verdict, str] = {
    "helped": "helped",
    "harmed": "harmed",
    "mixed": "better by one measure, worse by another",
    "unclear": "no clear difference",
    "diverged": "training alone diverged",
    "skipped": "not compared, to save time",
    "unfinished": "the comparison did not finish",
}
MOST_LISTED = 8  # ranks in a line


class Measure(BaseModel):
    """Both models' figures, and the simultaneous 95% interval of `joined` − `alone`."""

    model_config = STRICT
    joined: float
    alone: float
    low: float
    high: float

    def verdict(self, name: Name) -> Verdict:
        if self.low <= 0 <= self.high:
            return "unclear"
        return "helped" if (self.low > 0) == (name in HIGHER_IS_BETTER) else "harmed"

    def texts(self, name: Name) -> tuple[str, str, str]:
        """The two figures, and their difference with its interval."""
        ends = (self.joined - self.alone, self.low, self.high)
        if name == "accuracy":
            change = "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * each for each in ends))
            return f"{self.joined:.1%}", f"{self.alone:.1%}", change
        change = "{:+.3g} ({:+.3g} to {:+.3g})".format(*ends)
        return f"{self.joined:.4g}", f"{self.alone:.4g}", change


class Comparison(BaseModel):
    model_config = STRICT
    format: int = Field(default=FORMAT, ge=FORMAT, le=FORMAT)
    verdict: Verdict
    test_rows: int
    estimated_seconds: float | None
    measures: dict[Name, Measure] = {}

    @property
    def is_pending(self) -> bool:
        return self.verdict in ("skipped", "unfinished")

    def save(self, folder: NodeFolder) -> None:
        write_atomically(folder.alone, self.model_dump_json(indent=2) + "\n")


def verdict_of(measures: dict[Name, Measure]) -> Verdict:
    clear = {measure.verdict(name) for name, measure in measures.items()} - {"unclear"}
    return "mixed" if len(clear) > 1 else clear.pop() if clear else "unclear"


def read_comparison(folder: NodeFolder) -> Comparison | None:
    """That of a finished node. A damaged file counts as none, so that a resume replaces it."""
    with suppress(OSError, ValueError):
        if folder.finished and folder.alone.is_file():
            return Comparison.model_validate_json(folder.alone.read_bytes())
    return None


def is_under_way(folder: NodeFolder) -> bool:
    """Of a running node: whether it has nothing left to do but to compare."""
    found = read_comparison(folder)
    return found is not None and found.verdict == "unfinished" and not folder.waiting.exists()


def comparisons_in(out: Path) -> dict[int, Comparison]:
    return {each.rank: found for each in NodeFolder.all_in(out) if (found := read_comparison(each))}


def label(name: Name) -> str:
    return name if name in ("accuracy", "loss") else name.upper()


def how_to_get(comparisons: dict[int, Comparison], out: Path | None = None) -> str:
    """The advice for the comparisons that are still to be made, if there are any."""
    costs = [each.estimated_seconds or 0 for each in comparisons.values() if each.is_pending]
    if not costs:
        return ""
    minutes = math.ceil(min(sum(costs), 1e9) / 60)
    cost = f" (about {minutes:,} min of training)" if minutes > 1 else ""
    where = shlex.quote(str(out)) if out else "FOLDER"
    return f"To compare{cost}, run the same command with: --resume --compare-alone --out {where}"


def describe(out: Path) -> str:
    """One line for the end of a run, or none."""
    if not (comparisons := comparisons_in(out)):
        return ""
    ranks = defaultdict(list)
    for rank, each in comparisons.items():
        ranks[each.verdict].append(rank)
    parts = (f"{WORDS[key]} ({_nodes(ranks[key])})" for key in WORDS if key in ranks)
    line = f"Joining, against training alone: {'; '.join(parts)}."
    return f"{line} {how_to_get(comparisons, out)}".rstrip()


def _nodes(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks))
    return f"node {listed}" if len(ranks) <= MOST_LISTED else f"{len(ranks)} nodes"
