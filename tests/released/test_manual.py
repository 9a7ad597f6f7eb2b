"""The commands, files and programs in the manual and the examples of 0.1.0, word for word."""

import os
import re
import runpy
import shlex
import shutil
import sys

import click
import pytest
import torch

import peerfl
import peerfl.sweep
from peerfl.cli import main
from tests.released.cases import DATA, recorded
from tests.support.checkpoints import checkpoint
from tests.support.harness import FORKS, free_port, records, summary
from tests.support.tables import MINILM, command

SHELL, PYTHON, YAML = (recorded(f"manual-{language}") for language in ("sh", "python", "yaml"))
LINES = "".join(SHELL.values()).replace("\\\n", "").replace(" ...", "").splitlines()
COMMANDS = [shlex.split(line, comments=True)[1:] for line in LINES if line.startswith("peerfl ")]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    shutil.copytree(DATA / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def test_every_command_parses():
    assert len(COMMANDS) > 50
    for verb, *arguments in COMMANDS:
        each = main.get_command(click.Context(main), verb)
        _, left_over, _ = each.make_parser(click.Context(each)).parse_args(list(arguments))
        assert not left_over, (verb, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["backdoors-1", "comparing-defences-2"])
def test_a_command_with_plug_ins_runs(tmp_path, block):
    (tmp_path / "spike.py").write_text(PYTHON["backdoors-1"])
    arguments = shlex.split(SHELL[block].replace("\\\n", ""))[1:]
    command(*arguments, "--nodes", 4, "--rounds", 1, "--max-samples", 64, "--out", "run")
    assert summary("run")["byzantine_nodes"] == [0]
    assert all(records("run", rank)[0]["mixed"] for rank in (1, 2, 3))


@pytest.mark.parametrize(("block", "runs"), [("sweeps-0", 20), ("comparing-defences-0", 36)])
def test_a_grid_expands(tmp_path, block, runs):
    (tmp_path / "grid.yaml").write_text(YAML[block])
    assert len(peerfl.sweep.read_grid("grid.yaml").cells) == runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "printed"),
    [
        ("extending-2", r"0\.\d+ \[[\d, ]+\] .*runs"),
        ("how-it-works-0", r"torch.Size\(\[1000\]\)"),
        ("theory-0", r"0\.30\d+ 1\.3[67]\d+\n1\.1[89]"),
    ],
)
def test_a_snippet_prints_what_it_did(capsys, block, printed):
    exec(PYTHON[block], {})
    assert re.search(printed, capsys.readouterr().out)


def _script(path, environment, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.path.insert(0, os.path.dirname(path))
    sys.argv = [path]
    with open(log, "w", buffering=1) as sys.stdout:
        runpy.run_path(path, run_name="__main__")
    sys.stdout = sys.__stdout__


def launch(bench, path):
    """Runs a script as torchrun's only worker, and returns what it printed."""
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = str(bench.folder / path), environment, bench.folder / "log-0"
    bench.nodes[0] = FORKS.Process(target=_script, args=arguments)
    bench.nodes[0].start()
    assert bench.finish() == {0: 0}
    return bench.log(0)


def test_the_example_of_a_loop_runs(bench):
    assert re.match(r"node 0: accuracy (0\.[89]|1\.0)", launch(bench, "examples/own_loop.py"))


def test_the_example_of_a_trainer_runs(bench):
    checkpoint(bench.folder / MINILM, "bert")  # a folder of that name comes before the hub
    output = launch(bench, "examples/trainer.py")
    assert re.findall(r"node 0, round (\d): loss \d\.\d+", output) == ["0", "1"]
