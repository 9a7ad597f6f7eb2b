"""Reads a sweep's own JSON files, which the next start rewrites if they are damaged."""

import json
from pathlib import Path
from typing import Any

MANIFEST = "sweep.json"


def read_or_empty(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def listed_cells(out: Path) -> set[str]:
    """The names of the cells with which the sweep in `out` was last started."""
    runs = read_or_empty(out / MANIFEST).get("runs")
    return set(runs) if isinstance(runs, dict) else set()
