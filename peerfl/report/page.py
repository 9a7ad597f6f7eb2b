"""Fills a template, escaping every value, and words numbers for people."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from peerfl.support.files import write_atomically

UNMEASURED = "–"


def percent(share: float) -> str:
    return f"{share:.1%}"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def number(value: float) -> str:
    return f"{value:.4g}"


def count(value: float) -> str:
    return f"{value:,}"


def short(value: Any) -> str:
    """A setting without the folders of its path."""
    return "unset" if value is None else str(value).rpartition("/")[2]


def _or_unmeasured(word: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: UNMEASURED if value is None else word(value)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("peerfl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for word in (percent, duration, size, number, count):
        environment.filters[word.__name__] = _or_unmeasured(word)
    environment.filters["short"] = short
    return environment


def render_page(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> Path:
    page = render_page(template, **values)
    write_atomically(path, page.encode(errors="replace"))  # a file's name need not be Unicode
    return path
