"""Gathers a Config from a file, flags and a run to resume, and stores it again."""

from collections.abc import Iterable, Mapping
from os.path import expanduser, isdir
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from peerfl.config import migrations, scopes, script
from peerfl.config.datasets import emnist_in
from peerfl.config.hub import as_resumed
from peerfl.config.inputs import Inputs
from peerfl.config.jobs import HUB, form_of
from peerfl.config.model import CODE, Config
from peerfl.config.names import is_graph_file
from peerfl.config.options import Privacy, in_scope
from peerfl.errors import InputError, unknown
from peerfl.support import plugins
from peerfl.support.files import read_yaml, write_atomically

Group = TypeVar("Group", bound=BaseModel)
PATHS = in_scope(scopes.PATH)
SHARED = in_scope(scopes.SHARED)
TRANSIENT = set(in_scope(scopes.TRANSIENT))
OPERATIONAL = set(in_scope(scopes.LOCAL, scopes.TRANSIENT))  # what a resume may change


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def gather(
    file: Path | None, options: Mapping[str, Any], for_script: bool = False, **defaults: Any
) -> Config:
    """Options win over the file, the file over a resumed run, and that over the defaults."""
    given = read(file) if file else {}
    for key, value in anchor(options, Path.cwd()).items():
        given.pop(key, None)  # the file's key carries a line number that no longer applies
        given[key] = value
    resuming = validate({"resume": given.get("resume", False), "out": given.get("out")})
    if not (resuming.resume and resuming.out):
        config = _with_split(validate(defaults | given))
    else:
        stored, ignored = load(resuming.out), script.IGNORED if for_script else set()
        if not for_script:
            script.check_runnable(stored)
        if given.get("radius") == "auto":
            del given["radius"]  # what it came to mean at the run's start
        inputs = Inputs(resuming.out, stored.nodes)
        kept = stored.model_dump(exclude=TRANSIENT | ignored)
        kept = {key: inputs.follow(value) for key, value in kept.items()}
        stored, config = as_resumed(stored, validate(defaults | kept | given))
        if not migrations.keeps_emnist_classes(stored):
            config = _with_split(config)
        fixed = Config.model_fields.keys() - OPERATIONAL - ignored
        if not stored.byzantine:  # a site may have to give or raise its share of attackers
            fixed -= {"assumed_byzantine"}
        if config.extends(stored):
            config, fixed = _extended(stored, config), fixed - {"rounds", "settle", "horizon"}
        _check_unchanged(stored, config, resuming.out, fixed)
    if not for_script:
        script.check_runnable(config)
    for key in CODE:
        source = str(getattr(config, key)).rpartition(":")[0]
        if source.endswith(".py") and not Path(source).is_file():
            raise InputError(f"{flag(key)}: there is no file {source}")
    return config


def _extended(stored: Config, config: Config) -> Config:
    """A run with more rounds. Those that are done keep the radius and the schedule they had."""
    horizon = stored.decay_rounds
    if config.horizon not in (None, horizon):
        raise InputError(f"an extended run keeps its --horizon, which is {horizon}")
    return config.replace(horizon=horizon)


def _with_split(config: Config) -> Config:
    if config.dataset == "emnist" and config.data_dir:
        return config.replace(dataset=emnist_in(config.data_dir))
    return config


def read(file: Path) -> dict[str, Any]:
    values = read_yaml(file)
    migrations.check_format(file, values)
    return anchor(values, file.parent)


def anchor(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes every path absolute, so that it means the same in each process. Drops unset keys."""

    def absolute(key: str, value: Any) -> Any:
        if key in CODE and callable(value):
            return plugins.refer_to(key, value)
        if not isinstance(value, str | Path):
            return value
        text = str(value)
        if key == "model" and text.startswith(HUB) and text != HUB:
            local = folder / expanduser(text.removeprefix(HUB))
            return f"{HUB}{local.absolute()}" if isdir(local) else text
        is_path = key in PATHS or (key == "topology" and is_graph_file(text, folder))
        if key == "dataset":
            form = form_of(text)
            is_path = form.is_path if form else text != "" and isdir(folder / expanduser(text))
        is_code = key in CODE and text.rpartition(":")[0].endswith(".py")
        return str((folder / expanduser(text)).absolute()) if is_path or is_code else text

    return {key: absolute(key, value) for key, value in values.items() if value is not None}


def validate(values: Mapping[str, Any]) -> Config:
    return validate_as(Config, values)


def validate_as(group: type[Group], values: Mapping[str, Any]) -> Group:
    places = {key: f"{key.where}: " for key in values if hasattr(key, "where")}
    for key in values:
        if key not in Config.model_fields:
            raise InputError(places.get(key, "") + unknown("setting", key, Config.model_fields))
    try:
        return group.model_validate({str(key): value for key, value in values.items()})
    except ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    else:
        message = f"{error['msg'].replace('Input should', 'must')}, not {error['input']!r}"
    if error["loc"]:
        key = str(error["loc"][0])
        message = f"{places[key] + key if key in places else flag(key)}: {message}"
    raise InputError(message)


def _check_unchanged(stored: Config, config: Config, out: Path, keys: Iterable[str]) -> None:
    inputs = Inputs(out, stored.nodes)
    for key in sorted(keys):
        if difference := inputs.difference(key, getattr(stored, key), getattr(config, key)):
            raise InputError(f"the run in {out} has {flag(key)} {difference}")


def check_same_run(config: Config, out: Path) -> None:
    """For a node that joins others in their folder."""
    keys = {*SHARED, *Privacy.model_fields} - ({"nodes"} if config.members else set())
    _check_unchanged(load(out), config, out, keys)


def load(out: Path) -> Config:
    """The settings of the run in `out`."""
    if not (out / "config.yaml").is_file():
        raise InputError(f"{out} holds no run: it has no config.yaml")
    values = read(out / "config.yaml")
    config = validate(migrations.fill_in(values))
    return config if "radius" in values else migrations.with_old_radius(config)


def save(config: Config, out: Path) -> None:
    defining = {key: value for key, value in _stored(config).items() if key not in OPERATIONAL}
    if config.epsilon and config.form.is_path:  # a digest would confirm a guess at a row
        del defining["dataset"], defining["test_data"]
    Inputs.note(out, config.nodes, defining, config.resume)
    write(config, out)


def write(config: Config, out: Path) -> None:
    """Without reading the files that the settings name."""
    write_atomically(out / "config.yaml", yaml.safe_dump(_stored(config), sort_keys=False))


def _stored(config: Config) -> dict[str, Any]:
    left_out = TRANSIENT | script.unknown_settings(config)
    return {"format": migrations.FORMAT} | config.resolved().model_dump(
        mode="json", exclude=left_out
    )
