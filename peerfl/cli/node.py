import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerfl.cli.options import configured
from peerfl.errors import InputError

if TYPE_CHECKING:
    from peerfl.config import Config
    from peerfl.results.folder import NodeFolder


@configured
def node(config_file: Path | None, **options: Any) -> None:
    """Train as one node of a run across machines.

    Between sites, give --members and --key. Within one, give --peers and --rank, or use torchrun.
    """
    from peerfl.cli.node_progress import NodeProgress
    from peerfl.launch import joining, processes
    from peerfl.launch.control import Launch
    from peerfl.launch.supervisor import in_a_child, supervise
    from peerfl.results.failures import failures
    from peerfl.results.folder import is_running

    if Launch.current():
        os.dup2(1, 2)  # `peerfl run` shows this stream, and keeps torchrun's own to itself
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if joining.is_follower(config_file, options):
        return processes.follow(in_a_child)
    try:
        config = joining.gather(config_file, options)
    except InputError:
        if not under_torchrun or os.environ["LOCAL_RANK"] == "0":
            raise
        return  # the host's first node has the same settings, and tells of it for all

    # `peerfl run` has a view of its own, and under torchrun one node speaks for its host.
    quiet = Launch.current() or (under_torchrun and os.environ["LOCAL_RANK"] != "0")
    show = (lambda folder: None) if quiet else NodeProgress(config)
    folder = supervise(config, under_torchrun, partial(_say_how_to_continue, config), show)
    out = folder.path.parent
    if Launch.current():
        return
    if not is_running(out):
        from peerfl.cli import display

        if status := display.conclude(out):
            sys.exit(status)
    # Under torchrun, a failure here would end the nodes that still run.
    if not under_torchrun:
        for failure, ranks in failures(out).items():
            if folder.rank in ranks:
                click.echo(f"Error: {failure.message}", err=True)
                sys.exit(failure.exit_status)


def _say_how_to_continue(config: "Config", folder: "NodeFolder") -> None:
    from peerfl.cli.display import after_a_stop

    advice = after_a_stop(config, folder.path.parent, [folder])
    click.echo(f"node {folder.rank}: {advice}", err=True)
