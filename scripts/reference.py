"""Writes the commands and options of docs/reference.md from the command line's own definitions.

python -m scripts.reference
"""

import re
from collections.abc import Iterable
from pathlib import Path

import click

from peerfl.cli import VERBS, main, summary
from peerfl.cli.options import GroupedCommand
from peerfl.config import Config
from peerfl.config.options import GROUPS

PAGE = Path(__file__).parents[1] / "docs/reference.md"
BETWEEN_COMMENTS = re.compile(r"(?<=-->\n).*?(?=<!--)", re.DOTALL)
INTRODUCTION = """\
`run`, `simulate`, `node`, `check` and `sweep` take these. Each is also a YAML key and a Python
keyword (`--local-epochs` is `local_epochs`). A flag wins over the file."""


def updated(page: str) -> str:
    """The page, with what stands between its first two comments written anew."""
    return BETWEEN_COMMENTS.sub(lambda _: f"\n{_commands()}\n\n{_options()}\n\n", page, count=1)


def _commands() -> str:
    lines = ["## Commands", ""]
    for verb in VERBS:
        context = _context(verb)
        command = context.command
        usage = " ".join(["peerfl", verb, *command.collect_usage_pieces(context)[1:]])
        shared = Config.model_fields if isinstance(command, GroupedCommand) else {}
        own = (each for each in _flags(context) if each.name not in shared)
        lines.append(f"- **`{usage}`**: {summary(command)}")
        lines += [f"  {item}" for item in _items(own, context)]
    return "\n".join(lines)


def _options() -> str:
    context = _context("run")
    flags = {each.name: each for each in _flags(context)}
    parts = ["## Options", INTRODUCTION]
    for group in GROUPS:
        items = _items((flags[key] for key in group.model_fields), context)
        parts += [f"### {group.__name__}", "\n".join(items)]
    return "\n\n".join(parts)


def _context(verb: str) -> click.Context:
    command = main.get_command(click.Context(main), verb)
    assert command
    return click.Context(command)


def _flags(context: click.Context) -> list[click.Option]:
    return [each for each in context.command.params if isinstance(each, click.Option)]


def _items(flags: Iterable[click.Option], context: click.Context) -> list[str]:
    records = filter(None, (each.get_help_record(context) for each in flags))
    return [f"- `{names.split(' / ')[0]}`: {' '.join(text.split())}" for names, text in records]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
