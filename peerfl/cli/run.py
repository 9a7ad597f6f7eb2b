import sys
from pathlib import Path
from typing import Any

import click

from peerfl.cli.options import config_file, config_options


@click.command()
@config_file
@config_options
def run(config_file: Path | None, **options: Any) -> None:
    """Train on this machine, with a real process for each node."""
    from peerfl import settings
    from peerfl.cli import display
    from peerfl.runtime import launcher

    config = settings.gather(config_file, options)
    out = launcher.get_ready(config)
    with display.progress(config, out) as say:
        launcher.launch(config, out, say)
    sys.exit(display.conclude(out))
