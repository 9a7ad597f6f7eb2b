"""Turns each field of Config into a flag. Values stay text, for the settings to interpret."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from peerfl.config import NAMED, Config, settings
from peerfl.config.options import GROUPS
from peerfl.config.reading import Reading

_METAVARS: dict[Any, str] = {int: "N", float: "X", Path: "PATH", str: "TEXT"}
# What it takes to train one model on the sites' own files.
COMMON = (
    *("dataset", "target", "text", "model", "schema", "nodes"),
    *("members", "key", "rounds", "settle", "out", "resume"),
)


class GroupedCommand(click.Command):
    """A command whose `--help` lists the common settings first, and the rest by group."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {option.name: option.get_help_record(ctx) for option in options}
        own = [key for key in rows if key not in Config.model_fields]
        groups = {group.__name__: group.model_fields for group in GROUPS}
        for heading, keys in {"Common options": COMMON, "This command": own, **groups}.items():
            with formatter.section(heading):
                formatter.write_dl([row for key in keys if (row := rows.pop(key, None))])


def config_options(function: Callable[..., None]) -> Callable[..., None]:
    """A flag for each setting. One that is not given is None, so that the file's value stands."""
    for key, field in reversed(Config.model_fields.items()):
        function = _flag(key, field)(function)
    return function


def reading_options(function: Callable[..., None]) -> Callable[..., None]:
    """The flags for reading a file, which reach the function as one `reading`."""

    @wraps(function)
    def command(**options: Any) -> None:
        given = {key: value for key in Reading.model_fields if (value := options.pop(key))}
        function(reading=settings.validate_as(Reading, given), **options)

    for key, field in reversed(Reading.model_fields.items()):
        command = _flag(key, field)(command)
    return command


def configured(function: Callable[..., None]) -> click.Command:
    """A command that takes a config file and the flags."""
    file = click.argument("config_file", required=False, type=click.Path(path_type=Path))
    return click.command(cls=GroupedCommand)(file(config_options(function)))


def _or_none(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    return values or None


def _flag(key: str, field: FieldInfo) -> Callable[[Any], Any]:
    name, text, kind = key.replace("_", "-"), field.description or "", field.annotation
    if kind in (bool, bool | None):
        return click.option(f"--{name}/--no-{name}", default=None, help=text)
    if get_origin(kind) is tuple:
        each = "COLUMN" if key in Reading.model_fields else "GLOB"
        return click.option(f"--{name}", metavar=each, help=text, multiple=True, callback=_or_none)
    if get_origin(optional := (*get_args(kind), kind)[0]) is Literal:
        kind = optional
    if get_origin(kind) is Literal:
        metavar = "|".join(get_args(kind))
    else:
        metavar = _METAVARS[(*get_args(kind), kind)[0]]
        metavar += "|auto" if Literal["auto"] in get_args(kind) else ""
    if key in NAMED:
        text += f" Built in: {', '.join(NAMED[key])}. Your own: FILE.py:NAME."
    if field.default is not None:
        text += f"  [default: {field.default}]"
    return click.option(f"--{name}", metavar=metavar, help=text)
