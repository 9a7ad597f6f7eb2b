"""Expands a grid file into validated cells, each with a name that its settings alone decide."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from peerfl.config import Config, migrations, scopes, settings, share_of
from peerfl.config.options import in_scope
from peerfl.errors import InputError, PeerflError, unknown
from peerfl.support.files import Null, read_yaml
from peerfl.support.plugins import is_reference
from peerfl.sweep.manifest import listed_cells
from peerfl.topology import Topology

MAX_CELLS = 20_000
MODES = ("simulate", "run")
ATTACK_SETTINGS, LISTS = in_scope(scopes.ATTACK), in_scope(scopes.LIST)
Values = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    name: str
    config: Config


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    out: Path
    mode: str
    keep_models: bool


def read_grid(file: Path | str, **options: Any) -> Grid:
    """The grid in a file. Options win over its axes, and those over its base."""
    file = Path(file)
    base = read_yaml(file)
    migrations.check_format(file, base)
    blocks = base.pop("grid", None) or {}
    flags = settings.anchor(options, Path.cwd())
    base = _merge(settings.anchor(base, file.parent), flags)
    mode = _choice(base, "mode", MODES)
    keep_models = _choice(base, "keep_models", ("true", "false")) == "true"
    out = settings.validate({"out": base.pop("out", Path("runs", file.stem).absolute())}).out
    assert out
    for key, value in base.items():
        if isinstance(value, dict) or (isinstance(value, list) and key not in LISTS):
            raise InputError(f"{_where(key)} has several values; put it under `grid:`")

    blocks = blocks if isinstance(blocks, list) else [blocks]
    if not all(isinstance(block, dict) for block in blocks):
        raise InputError(f"{file}: `grid` must be a mapping of axes, or a list of such mappings")
    if (count := sum(map(_count, blocks))) > MAX_CELLS:
        raise InputError(f"{file} has {count:,} cells; the limit is {MAX_CELLS:,}")
    points = [point for block in blocks for point in _expand(block)]
    axes = {key for point in points for key in point}
    flags = {key: flags[key] for key in flags if key in base}
    given = [settings.anchor(_merge(base, point, flags), file.parent) for point in points]
    cells, begun = _cells(_with_model_defaults(given, mode), mode, axes), listed_cells(out)
    if begun - cells.keys():  # like a resumed run, a sweep keeps the defaults that it began with
        earlier = (_cells(given, mode, axes, **each) for each in ({}, migrations.FORMAT_1_OF_JOBS))
        cells = max(cells, *earlier, key=lambda each: len(begun & each.keys()))
    return Grid(list(cells.values()), out, mode, keep_models)


def _with_model_defaults(given: list[Values], mode: str) -> Iterator[Values]:
    """Those that depend on the user's own model, which is made once to see what it holds."""
    found: dict[object, Values] = {}
    for values in given:
        is_own = is_reference(str(values.get("model", "")))
        config = _config(_drop_unused_attack(values), mode) if is_own else None
        if config and config.awaits_model_defaults:
            from peerfl.node.defaults import model_defaults

            if (key := (config.model, values.get("optimizer"))) not in found:
                found[key] = {}
                with suppress(PeerflError):  # which its runs report, while the others go on
                    found[key] = model_defaults(config)
            values = _merge(found[key], values)
        yield values


def _cells(
    given: Iterable[Values], mode: str, axes: Collection[str], **defaults: Any
) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for values in given:
        config = _config(_merge(defaults, _drop_unused_attack(values)), mode)
        name = _name(config, mode, axes)
        cells.setdefault(name, Cell(name, config))
    return cells


def _where(key: str) -> str:
    return f"{key.where}: {key}" if hasattr(key, "where") else settings.flag(key)


def _choice(values: Values, name: str, valid: tuple[str, ...]) -> str:
    """Takes out a setting of the sweep itself. The first valid value is the default."""
    key = next((key for key in values if key == name), name)
    value = str(values.pop(key, valid[0])).lower()
    if value not in valid:
        raise InputError(f"{_where(key)}: {unknown('value', value, valid)}")
    return value


def _merge(*layers: Mapping[str, Any]) -> Values:
    """Merges layers. Later ones win, and keep their keys, which carry a line for errors."""
    merged: Values = {}
    for layer in layers:
        merged = {key: value for key, value in merged.items() if key not in layer} | dict(layer)
    return merged


def _items(key: str, value: Any) -> list[Any]:
    if value == []:
        raise InputError(f"{_where(key)} has no values")
    items = value if isinstance(value, list) else [value]
    return [None if isinstance(item, Null) else item for item in items]


def _count(block: Values) -> int:
    return math.prod(
        sum(_count(item) if isinstance(item, dict) else 1 for item in _items(key, value))
        for key, value in block.items()
    )


def _expand(block: Values) -> list[Values]:
    axes = [
        [
            choice
            for item in _items(key, value)
            for choice in (_expand(item) if isinstance(item, dict) else [{key: item}])
        ]
        for key, value in block.items()
    ]
    return [_merge(*choices) for choices in product(*axes)]


def _drop_unused_attack(values: Values) -> Values:
    """Drops the attack's settings if there are no attackers, so that such cells are one run."""
    try:
        nodes = int(values.get("nodes", Config.model_fields["nodes"].default))
        peaceful = str(values.get("attack", "")).lower() == "none"
        peaceful = peaceful or share_of(float(values["byzantine"]), nodes) == 0
    except (KeyError, TypeError, ValueError, OverflowError):
        return values  # validation says what is wrong
    return {k: v for k, v in values.items() if k not in ATTACK_SETTINGS} if peaceful else values


def _config(values: Values, mode: str) -> Config:
    for key in values:
        if key in ("out", "mode", "keep_models"):
            raise InputError(f"{_where(key)} is the same for the whole sweep, so it is no axis")
        if key in ("resume", "peers", "rank"):
            raise InputError(f"{_where(key)} does not apply: a sweep starts and resumes its runs")
    config = settings.gather(None, values)
    Topology.of(config)
    if mode == "run" and config.omniscient:
        raise InputError("--omniscient needs `mode: simulate`")
    if mode == "simulate" and config.processes > 1:
        raise InputError("--processes needs `mode: run`")
    if mode == "simulate" and config.backend != "gloo":
        raise InputError(f"--backend {config.backend} needs `mode: run`")
    return config


def _name(config: Config, mode: str, axes: Collection[str]) -> str:
    # Another data folder may hold other data; threads and the like count only as axes.
    ignored = settings.OPERATIONAL - {"data_dir", *axes}
    identity = {k: v for k, v in migrations.changed_settings(config).items() if k not in ignored}
    digest = hashlib.sha256(json.dumps([mode, identity], sort_keys=True).encode()).hexdigest()
    rule, attack = (name.rpartition(":")[2][:30] for name in (config.rule, config.attack))
    name = f"{rule}_{attack}_{config.byzantine:g}_seed{str(config.seed)[:20]}_{digest[:10]}"
    return re.sub(r"[^\w.-]", "", name)
