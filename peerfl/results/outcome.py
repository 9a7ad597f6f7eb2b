"""One run among many, as a table or a comparison needs it."""

from dataclasses import dataclass, field
from pathlib import Path

from peerfl.config import Config, settings
from peerfl.results.folder import NodeFolder
from peerfl.results.summary import Summary
from peerfl.results.totals import Totals


@dataclass(frozen=True)
class Outcome:
    name: str
    config: Config
    summary: Summary = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def status(self) -> str:
        return self.summary.get("status", "failed" if self.error else "pending")

    @property
    def is_done(self) -> bool:
        """Whether it has its result. That nodes ended far apart is one, which no resume changes."""
        summary = self.summary
        if self.status == "degraded" and summary.get("far_apart"):
            return not (summary["lost_nodes"] or summary["isolated_nodes"])
        return self.status == "complete"

    @property
    def error_rate(self) -> float | None:
        """The test error rate: 1 minus the honest accuracy."""
        accuracy = self.summary.get("honest_accuracy")
        return None if accuracy is None else 1 - accuracy


def phase_seconds(out: Path) -> dict[str, float]:
    """The mean time in each phase, over the rounds that honest nodes took part in."""
    attackers = settings.load(out).attackers
    honest = (folder for folder in NodeFolder.all_in(out) if folder.rank not in attackers)
    return Totals(record for folder in honest for record in folder.records()).mean_seconds()
