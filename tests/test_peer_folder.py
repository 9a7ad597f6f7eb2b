"""What a Peer refuses, and what its run folder says."""

import json
import socket
from types import SimpleNamespace

import pytest
import torch
import yaml
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn

import peerfl
from peerfl.cli import main
from peerfl.support import stopwatch
from scripts.federation import Federation
from tests.support.harness import free_port, records, summary
from tests.support.rig import Network


class Net(nn.Linear):
    pass


@pytest.fixture
def alone(tmp_path):
    """The options of a network of one node."""
    (tmp_path / "peers.txt").write_text(f"127.0.0.1:{free_port()}\n")
    return {"peers": tmp_path / "peers.txt", "rank": 0, "out": tmp_path / "out"}


def train(model, **options):
    with peerfl.Peer(model, rounds=2, **options) as peer:
        for round in peer.rounds():
            peer.mix(loss=1 / (round + 1), auc=round)
    return options["out"]


def test_ctrl_c_leaves_the_status_stopped(alone):
    with pytest.raises(KeyboardInterrupt), peerfl.Peer(Net(2, 2), rounds=2, **alone) as peer:
        peer.mix()
        raise KeyboardInterrupt
    assert summary(alone["out"])["status"] == "stopped"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_folder_describes_the_script_and_only_the_script_resumes_it(alone, tmp_path):
    model = Net(2, 2)
    out = train(model, **alone)
    stored = yaml.safe_load((out / "config.yaml").read_text())
    assert stored["model"].endswith(":Net") and not {"lr", "batch_size"} & stored.keys()
    page = (out / "report.html").read_text()
    assert ":Net" in page and "batch_size" not in page
    assert not {"demo", "tiny", "sgd"} & set(map(str, stored.values()))
    assert not any(f">{word}<" in page for word in ("demo", "tiny", "sgd"))
    assert cli("status", out).exit_code == 0

    before, again = contents(out), ("--resume", "--out", out, "--rounds", 3)
    for command in (("simulate", *again), ("run", *again), ("simulate", out / "config.yaml")):
        result = cli(*command)
        assert result.exit_code == 2 and "only that script" in result.output
    assert contents(out) == before

    assert cli("export", out, "--to", tmp_path / "export").exit_code == 0
    exported = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, model.state_dict())
    assert json.loads((tmp_path / "export" / "peerfl.json").read_text())["model"].endswith(":Net")


@pytest.mark.slow
def test_the_export_of_a_scripts_adapter_is_refused(alone, tmp_path):
    import peft

    model = peft.get_peft_model(nn.Sequential(Net(4, 4)), peft.LoraConfig(target_modules=["0"]))
    result = cli("export", train(model, **alone), "--to", tmp_path / "export")
    assert result.exit_code == 2 and "PeftModel" in result.output
    assert "save_pretrained" in result.output and not (tmp_path / "export").exists()


@pytest.mark.slow
def test_after_settling_the_summary_has_the_last_figures_and_says_whose_they_are(alone):
    out = train(Net(2, 2), settle=2, **alone)
    assert [record["loss"] for record in records(out, 0)] == [1, 0.5, None, None]
    found = summary(out)
    assert (found["honest_loss"], found["metrics"]) == (0.5, {"auc": 1})
    assert found["measured_before_mixing"] is True
    assert "not of the saved model" in (out / "report.html").read_text()


def test_the_scripts_training_time_is_recorded(alone, monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    with peerfl.Peer(Net(2, 2), rounds=2, **alone | {"out": None}) as peer:
        clock.now += 100  # loading data is no training
        for round in peer.rounds():
            clock.now += 7 + round
            seconds = peer.mix()["seconds"]
            assert seconds["train"] == sum(seconds.values()) == 7 + round


def test_a_member_needs_a_score_or_a_rule(tmp_path):
    federation = Federation(tmp_path)
    federation.add(f"127.0.0.1:{free_port()}")
    options = federation.options(0) | {"rounds": 1}
    with pytest.raises(peerfl.InputError, match=r"members=.*score=.*rule="):
        peerfl.Peer(Net(2, 2), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    (tmp_path / "run.yaml").write_text("rule: balance\n")
    for file, more in [(None, {"score": lambda model: 1.0}), (tmp_path / "run.yaml", {})]:
        with peerfl.Peer(Net(2, 2), file, **options, **more) as peer:
            assert peer.mix()["round"] == 0


@pytest.mark.slow
def test_a_member_that_starts_again_keeps_its_rule_and_its_files_settings(tmp_path):
    federation = Federation(tmp_path)
    federation.add(f"127.0.0.1:{free_port()}")
    options = federation.options(0) | {"rounds": 2, "out": tmp_path / "out", "lr": 0.5}
    with peerfl.Peer(Net(2, 2), rule="balance", **options) as peer:
        peer.mix()
    with peerfl.Peer(Net(2, 2), **options) as peer:
        assert (peer.round, peer.config.rule) == (1, "balance")


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 0])
def test_a_finished_member_that_is_resumed_gets_its_model_and_opens_no_link(tmp_path, every):
    federation, port = Federation(tmp_path), free_port()
    federation.add(f"127.0.0.1:{port}")
    options = federation.options(0) | {"rule": "balance", "out": tmp_path / "out"}
    trained, fresh = Net(2, 2), Net(2, 2)
    out = train(trained, checkpoint_every=every, **options)
    with peerfl.Peer(fresh, resume=True, **options) as peer:
        assert not list(peer.rounds())
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port)).close()
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())
    assert summary(out)["status"] == "complete"


def test_another_kind_of_device_is_refused_by_name(alone):
    with pytest.raises(peerfl.InputError, match=r"device meta.*use_cpu=True"):
        peerfl.Peer(nn.Sequential(Net(2, 2), Net(2, 2, device="meta")), **alone)
    assert not alone["out"].exists()


def test_a_round_waits_for_the_gpu_that_holds_the_model(monkeypatch):
    gpu, waited = torch.device("cuda", 3), []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: waited.append(device))
    [node] = Network([[0.0]]).members
    node.replica = SimpleNamespace(vector=SimpleNamespace(device=gpu))
    node.begin_round()
    node.watch.switch(None)
    assert waited == [gpu, gpu]
