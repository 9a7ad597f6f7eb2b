"""The look that all charts share, and their form inside a page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, FAINT = "#1f2937", "#6b7280", "#e5e7eb"
HONEST, ATTACKER, LOST = "#0f7b8a", "#d9480f", "#9ca3af"
PALETTE = (HONEST, "#e69f00", "#7b52ab", "#56b4e9", ATTACKER, "#5c940d", "#cc79a7", INK, LOST)
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "peerfl",  # the same records give the same page
    "text.parse_math": False,  # a user's name may hold a dollar sign
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": LOST,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "lines.markersize": 4,
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # it is the browser that draws the names
        yield


def new_axes(width: float = 5.4, height: float = 3.1) -> Axes:
    """Without pyplot, so that no window or global state is involved."""
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def legend_above(axes: Axes, columns: int = 3, **options: Any) -> None:
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
    axes.legend(ncols=columns, columnspacing=1.2, handlelength=1.6, **place, **options)


def render(axes: Axes, format: str) -> bytes:
    figure, image = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    undated = {"Date": None} if format == "svg" else None
    figure.savefig(image, format=format, dpi=150, metadata=undated)
    return image.getvalue()


def embed(axes: Axes) -> str:
    """A data address for an <img>, in which nothing can run or load."""
    return "data:image/svg+xml;base64," + base64.b64encode(render(axes, "svg")).decode()
