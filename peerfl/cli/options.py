"""Turns each field of Config into a flag. Values stay text, for the settings to interpret."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from peerfl.config import NAMED, Config

Command = TypeVar("Command", bound=Callable[..., Any])
_METAVARS: dict[Any, str] = {int: "N", float: "X", Path: "PATH", str: "TEXT"}

config_file = click.argument("config_file", required=False, type=click.Path(path_type=Path))


def config_options(command: Command) -> Command:
    """An option that is not given is None, so that the config file's value stands."""
    for key, field in reversed(Config.model_fields.items()):
        name, text, kind = key.replace("_", "-"), field.description or "", field.annotation
        if kind is bool:
            command = click.option(f"--{name}/--no-{name}", default=None, help=text)(command)
            continue
        if get_origin(kind) is Literal:
            metavar = "|".join(get_args(kind))
        else:
            metavar = _METAVARS[(*get_args(kind), kind)[0]]
        if key in NAMED:
            text += f" One of {', '.join(NAMED[key])}; or FILE.py:NAME."
        if field.default is not None:
            text += f"  [default: {field.default}]"
        command = click.option(f"--{name}", metavar=metavar, help=text)(command)
    return command
