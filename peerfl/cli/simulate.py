import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peerfl.cli.options import configured


@configured
def simulate(config_file: Path | None, **options: Any) -> None:
    """Train on this machine, with all nodes in one process."""
    from peerfl.cli import display
    from peerfl.config import settings

    config = settings.gather(config_file, options)
    from peerfl.simulation import run_simulation

    with ExitStack() as view:

        def follow(out: Path) -> None:
            view.enter_context(display.progress(config, out))

        result = run_simulation(config, follow)
    sys.exit(display.conclude(result.out))
