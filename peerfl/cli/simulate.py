import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from peerfl.cli.options import config_file, config_options


@click.command()
@config_file
@config_options
def simulate(config_file: Path | None, **options: Any) -> None:
    """Train the same nodes in one process."""
    from peerfl import settings
    from peerfl.cli import display

    config = settings.gather(config_file, options)
    from peerfl.runtime.simulation import run_simulation

    with ExitStack() as view:

        def follow(out: Path) -> None:
            view.enter_context(display.progress(config, out))

        result = run_simulation(config, follow)
    sys.exit(display.conclude(result.out))
