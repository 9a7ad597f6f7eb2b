"""What the command line says before any node starts."""

import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from peerfl.cli import main
from peerfl.errors import InputError
from peerfl.network.addresses import read_peers


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PEERFL_SECRET", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "typo.yaml").write_text("rounds: 2\nbyzantin: 0.2\n")
    (tmp_path / "three.edges").write_text("0 1\n1 2\n")
    (tmp_path / "peers.txt").write_text("192.0.2.1:29400\n192.0.2.2:29400\n")
    (tmp_path / "old" / "node-0").mkdir(parents=True)
    (tmp_path / "mine.py").write_text(
        "import torch\ndef broken():\n    return 1 / 0\ndef narrow():\n"
        "    return torch.nn.Linear(3, 2)\n"
    )
    return tmp_path


def invoke(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.slow
def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "peerfl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(verb in result.stdout for verb in ("run", "node", "simulate", "sweep", "check"))
    assert "click" in result.stderr and " torch" not in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run typo.yaml", "typo.yaml:2: unknown setting 'byzantin'; did you mean 'byzantine'?"),
        ("run --alpha 2", "--alpha"),
        ("run --topology three.edges", "has 3 nodes, but --nodes is 8"),
        ("run --attack gaussian", "needs attackers"),
        ("run --byzantine 0.5", "needs an --attack"),
        ("run --out old", "already holds a run"),
        ("simulate --out old", "already holds a run"),
        ("run --resume --out nowhere", "holds no run"),
        ("run --omniscient", "peerfl simulate"),
        ("run --backend nccl", "needs --device cuda"),
        ("run --model mine.py:broken", 'mine.py", line 3, in broken'),
        ("check --model mine.py:narrow", "passing one batch"),
        ("node", "must be started by torchrun"),
        ("node --peers peers.txt --rank 0", "needs a secret"),
        ("node --peers peers.txt --rank 0 --nodes 3", "lists 2"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(folder, line, message):
    result = invoke(line)
    assert result.exit_code == 2
    assert result.output.count(message) == 1 and result.output.startswith("Error: ")
    assert not (folder / "runs").exists()


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [(0, "", "sees no GPU"), (1, "--backend nccl", "a GPU for each node")],
)
def test_missing_gpus_are_named(monkeypatch, gpus, options, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    result = invoke(f"run --nodes 2 --device cuda {options}")
    assert result.exit_code == 2 and message in result.output


@pytest.mark.slow
def test_check_estimates_the_traffic_that_a_run_then_has(folder):
    options = "--model mlp --nodes 4 --rounds 1 --max-samples 50"
    checked = invoke(f"check {options}")
    assert checked.exit_code == 0 and "Warning" not in checked.output
    assert not (folder / "runs").exists()
    assert "at most 317.4 kB" in checked.output  # three of 25,450 weights and 1,000 numbers
    assert "received 1.3 MB" in invoke(f"simulate {options}").output
    # 100 columns of 256 numbers, each in 64 bytes and a check byte, and the same sketches
    assert "with --compress 18.5 kB, 0.00 s" in checked.output
    assert (
        "whole models would take 317.4 kB, 0.03 s" in invoke(f"check {options} --compress").output
    )
    output = invoke(f"simulate {options} --compress --out lean").output
    assert "received 74.2 kB; a full exchange would take 1.2 MB, 16× as much" in output
    assert "16× fewer bytes" in (folder / "lean" / "report.html").read_text()


def test_check_counts_the_models_that_a_node_pulls_and_holds():
    def said(line, options=""):
        output = invoke(f"check --model mlp --nodes 21 --max-samples 50 {options}").output
        return output.partition(line)[2].partition("One batch")[0]

    plain, guarded = (float(said("Memory:  about ", x).split()[0]) for x in ("", "--anti-backdoor"))
    assert guarded - plain == pytest.approx(21 * 25_450 * 4 / 1e6, abs=0.1)
    moving = float(said("Memory:  about ", "--outer-momentum 0.5").split()[0])
    assert moving - plain == pytest.approx(25_450 * 4 / 1e6, abs=0.1)  # printed to a tenth
    alone = said("Traffic: ", "--rule local")
    assert alone.startswith("at most 0 bytes") and "with --" not in alone


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--topology ring --attack nan --byzantine 0.5", "not connected"),
        ("--nodes 2 --attack nan --byzantine 0.5", "only attackers surround"),
        ("--rule krum --attack nan --byzantine 0.5", "2f + 3"),
        ("--sketch-size 20", "too small"),
    ],
)
def test_check_warns(options, warning):
    result = invoke(f"check --model mlp {options}")
    assert result.exit_code == 0 and warning in result.output


@pytest.mark.parametrize(
    "text",
    [
        "a.example:1\n[::1]:2\n",
        "\ufeff# ours\r\n\r\nA.Example:1  # first\r\n[::1]:2",
        "Rank,Host,Port\n0,a.example,1\n,,\n1,[::1],2\n",
        "a.example\t1\n[::1] 2\n",
    ],
)
def test_peer_lists_read_as_people_save_them(folder, text):
    (folder / "list").write_bytes(text.encode())
    assert read_peers(folder / "list") == [("a.example", 1), ("::1", 2)]


@pytest.mark.parametrize("second", ["b", "b:0", "b:70000", "a:1", "5 b:2", "::1:2", "b:1 c:2"])
def test_a_bad_peer_is_refused_with_its_line(folder, second):
    (folder / "list").write_text(f"a:1\n{second}\n")
    with pytest.raises(InputError, match="list:2: "):
        read_peers(folder / "list")


def test_ctrl_c_in_the_import_of_a_compiled_module_is_nobodys_mistake(folder):
    (folder / "compiled.py").write_text("raise ImportError('failed') from KeyboardInterrupt()")
    result = CliRunner().invoke(main, ["simulate", "--model=compiled.py:model"])
    assert (result.exit_code, result.output) == (130, "")
