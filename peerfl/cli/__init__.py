"""The command line. Each verb is a module that parses, calls and prints."""

import importlib
import logging
import signal
from typing import Any

import click

from peerfl import __version__
from peerfl.errors import PeerflError, describe_bug
from peerfl.support import plugins
from peerfl.support.signals import is_interrupt, on_stop

VERBS = (
    *("run", "simulate", "keygen", "schema", "check", "node", "status"),
    *("export", "predict", "generate", "report", "audit", "sweep", "topology"),
)
INTERRUPTED = 130


def summary(command: click.Command) -> str:
    """The first sentence of a command's help, however long."""
    return command.get_short_help_str(limit=len(command.help or ""))


class Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        return getattr(importlib.import_module(f"peerfl.cli.{cmd_name}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps the summaries, which click would cut at the terminal's edge."""
        commands = {verb: self.get_command(ctx, verb) for verb in VERBS}
        with formatter.section("Commands"):
            formatter.write_dl([(verb, summary(each)) for verb, each in commands.items() if each])

    def invoke(self, ctx: click.Context) -> Any:
        logging.basicConfig(format="%(message)s")
        try:
            with on_stop(signal.default_int_handler), plugins.hiding_arguments("peerfl"):
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if is_interrupt(error):
                ctx.exit(INTERRUPTED)
            if isinstance(error, PeerflError):
                click.echo(f"Error: {error}", err=True)
                ctx.exit(error.exit_status)
            click.echo(describe_bug(), err=True)
            ctx.exit(PeerflError.exit_status)


@click.group(cls=Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Train one model across sites that keep their data, with no server, though some may lie.

    Try your own file on this machine:

    \b
      peerfl run --dataset rows.csv --target COLUMN --nodes 3

    Across sites, the steps are keygen, schema, check, node and export.
    """
