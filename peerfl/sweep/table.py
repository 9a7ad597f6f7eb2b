"""results.csv: a row for each run, a column for each setting and each measure."""

import csv
import io
from pathlib import Path
from typing import Any

from peerfl.config import settings
from peerfl.results.outcome import Outcome
from peerfl.support.files import write_atomically

MEASURES = (
    *("honest_accuracy", "worst_honest_accuracy", "honest_loss", "attack_success_rate"),
    *("byzantine_accepted_rate", "honest_accepted_rate", "apart", "far_apart"),
    *("bytes_sent", "bytes_received", "bytes_full"),
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_table(path: Path, outcomes: list[Outcome]) -> None:
    phases = sorted({phase for outcome in outcomes for phase in outcome.seconds})
    metrics = sorted({name for outcome in outcomes for name in outcome.summary.get("metrics", {})})
    rows = [_row(outcome, phases, metrics) for outcome in outcomes]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0].keys())
    writer.writerows(map(_inert, row.values()) for row in rows)
    write_atomically(path, text.getvalue())


def _row(outcome: Outcome, phases: list[str], metrics: list[str]) -> dict[str, Any]:
    return {
        "run": outcome.name,
        "status": outcome.status,
        **outcome.config.model_dump(mode="json", exclude=settings.TRANSIENT),
        "test_error_rate": outcome.error_rate,
        **{key: outcome.summary.get(key) for key in MEASURES},
        **{f"metric_{name}": outcome.summary.get("metrics", {}).get(name) for name in metrics},
        **{f"seconds_{phase}": outcome.seconds.get(phase) for phase in phases},
        "error": outcome.error,
    }


def _inert(value: Any) -> Any:
    """Escapes text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value
