"""The report's section "Did joining help?"."""

from pathlib import Path
from typing import Any

from peerfl.results import alone


def section(out: Path) -> dict[str, Any]:
    """What alone.html shows."""
    sites = alone.comparisons_in(out)
    advice = alone.how_to_get(sites)  # without our path, since the page travels
    return {"sites": sites, "advice": advice, "words": alone.WORDS, "label": alone.label}
