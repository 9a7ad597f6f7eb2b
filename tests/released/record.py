"""How the runs and the sweep in data/ were written, in a checkout of 0.1.0. No test runs this:

python -m tests.released.record
"""

import subprocess
import sys
from contextlib import suppress
from unittest import mock

import yaml

import peerfl
from peerfl.results.store import NodeStore
from peerfl.sweep import read_grid, run_sweep
from tests.released.cases import DATA, INTERRUPTED, SMALL

GRID = {"model": "mlp", "nodes": 4, "rounds": 1, "max_samples": 32, "keep_models": False}
GRID["grid"] = [
    {"rule": ["sketchguard", "fedavg"], "threat": [{"attack": "gaussian", "byzantine": 0.25}]},
    SMALL,
]


def interrupt(name, options):
    """Ctrl-C in the third round, between two nodes' checkpoints."""
    commit = NodeStore.commit

    def commit_until_stopped(store, record, state):
        if (record["round"], store.folder.rank) == (2, 2):
            raise KeyboardInterrupt
        commit(store, record, state)

    with mock.patch.object(NodeStore, "commit", commit_until_stopped), suppress(KeyboardInterrupt):
        peerfl.simulate(out=DATA / f"interrupted-{name}", **options)


def finish_on_real_processes():
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in INTERRUPTED["trust"].items()]
    command = [sys.executable, "-m", "peerfl", "run", f"--out={DATA / 'finished'}", *flags]
    subprocess.run(command, check=True)


def sweep_all_but_the_last_cell():
    def stop(outcome):
        if outcome.config.rule == "fedavg":
            raise KeyboardInterrupt

    (DATA / "grid.yaml").write_text(yaml.safe_dump(GRID, sort_keys=False))
    with suppress(KeyboardInterrupt):
        run_sweep(read_grid(DATA / "grid.yaml", out=DATA / "sweep"), jobs=1, on_outcome=stop)


if __name__ == "__main__":
    for name, options in INTERRUPTED.items():
        interrupt(name, options)
    finish_on_real_processes()
    sweep_all_but_the_last_cell()
    # Pages are large, logs hold paths, and neither is read again.
    for pattern in ("*.html", "log.txt", ".lock"):
        for path in DATA.rglob(pattern):
            path.unlink()
