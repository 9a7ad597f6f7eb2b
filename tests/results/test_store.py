"""Checkpoints, records and the summary, through stops, damage and a full disk."""

import errno
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from peerfl import Config, InputError, PeerflError
from peerfl.config import settings
from peerfl.results.failures import failures, record_failure
from peerfl.results.folder import NodeFolder, prepare
from peerfl.results.record import make_record
from peerfl.results.store import NodeStore
from peerfl.results.summary import summarise
from tests.support.folders import meeting
from tests.support.rig import plug, simulate


def outcome(result):
    """Everything that a run leaves, but for its timings."""
    ranks = result.summary["nodes_seen"]
    records = [[record | {"seconds": None} for record in result.records(r)] for r in ranks]
    models = [{k: v.tolist() for k, v in result.state_dict(r).items()} for r in ranks]
    return result.summary, records, models


def stop(out, method, rank, round, **options):
    """Runs until one node is about to call `method` in one round."""
    original, calls = getattr(NodeStore, method), iter(range(100))

    def interrupted(store, *arguments):
        if store.folder.rank == rank and next(calls) == round:
            raise KeyboardInterrupt
        original(store, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NodeStore, method, interrupted)
        simulate(out, **options)


def resume(out, **options):
    return outcome(simulate(out, resume=True, **options))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return outcome(simulate(tmp_path_factory.mktemp("undisturbed"), rounds=4))


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "bait", "max_pulls": 2},
        {"attack": "directed", "rule": "fedavg", "attack_scale": 0.01, "topology": "er:0.6"},
        {"attack": "ascent", "omniscient": True, "attack_scale": 0.2},
        {"attack": "alie", "rule": "ubar", "batch_size": 4, "model": plug("batch_norm")},
        {"attack": "reverse", "rule": "peerguard", "attack_scale": 0.05},
        {"attack": "splinter", "rule": "peerguard", "compress": True, "model": plug("batch_norm")},
        {"attack": "label-flip", "model": plug("bfloat16"), "wire_dtype": "float16"},
        {"attack": "nan", "model": plug("frozen"), "init": "independent", "checkpoint_every": 2},
    ],
    ids=lambda options: options["attack"],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, options):
    options = options | {"nodes": 4, "byzantine": 0.25, "rounds": 5}
    stop(tmp_path / "stopped", "commit", 0, 3, **options)
    assert resume(tmp_path / "stopped", **options) == outcome(simulate(tmp_path / "all", **options))


@pytest.mark.parametrize(
    ("method", "rank", "round"),
    [
        ("commit", 0, 0),  # before any checkpoint
        ("commit", 1, 0),  # between two nodes' first checkpoints
        ("commit", 2, 2),  # and between later ones
        ("_append", 2, 2),  # between a checkpoint and its record
        ("_append", 2, 3),
        ("export", 1, 0),
    ],
)
def test_a_stop_at_any_point_neither_doubles_nor_loses(tmp_path, undisturbed, method, rank, round):
    stop(tmp_path, method, rank, round, rounds=4)
    assert resume(tmp_path, rounds=4) == undisturbed


def test_resuming_trains_only_what_is_left(tmp_path, undisturbed):
    stop(tmp_path, "commit", 0, 2, rounds=4)
    rounds = NodeFolder(tmp_path, 0).rounds
    before = rounds.read_bytes()  # with timings, which a second go would not repeat
    rounds.write_bytes(before + b'{"format": 1, "rou')
    assert resume(tmp_path, rounds=4) == undisturbed
    finished = rounds.read_bytes()
    assert finished.startswith(before)
    assert resume(tmp_path, rounds=4) == undisturbed
    assert rounds.read_bytes() == finished
    assert len(list(tmp_path.glob("node-0/checkpoint-*"))) == 2


def test_a_finished_run_is_left_alone_even_without_checkpoints(tmp_path):
    simulate(tmp_path, checkpoint_every=0)
    before = files_in(tmp_path)  # with timings, which a second go would not repeat
    resume(tmp_path, checkpoint_every=0)
    assert files_in(tmp_path) == before


def test_a_resume_exports_a_damaged_model_again_and_forgets_old_errors(tmp_path, undisturbed):
    simulate(tmp_path, rounds=4)
    folder = NodeFolder(tmp_path, 1)
    folder.model.write_bytes(b"")
    record_failure(folder, PeerflError("killed"))
    assert resume(tmp_path, rounds=4) == undisturbed
    assert not failures(tmp_path)


def test_a_run_without_checkpoints_that_stopped_among_its_exports_ends(tmp_path, undisturbed):
    stop(tmp_path, "export", 1, 0, rounds=4, checkpoint_every=0)
    assert resume(tmp_path, rounds=4, checkpoint_every=0) == undisturbed


def test_nodes_with_no_checkpoint_in_common_are_refused_and_left_alone(tmp_path):
    stop(tmp_path, "commit", 0, 4, rounds=5)
    for path in tmp_path.glob("node-2/checkpoint-4*"):
        path.unlink()
    for path in tmp_path.glob("node-1/checkpoint-3*"):
        path.unlink()
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="no checkpoint in common"):
        resume(tmp_path, rounds=5)
    assert files_in(tmp_path) == before


def flip_a_bit(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[:-9], lambda _: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, undisturbed, caplog, damage):
    stop(tmp_path, "commit", 0, 3, rounds=4)
    path = tmp_path / "node-1" / "checkpoint-3.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert resume(tmp_path, rounds=4) == undisturbed
    assert f"{path} is damaged; going back to the state after 2 rounds" in caplog.text


def files_in(folder):
    return {path: path.read_bytes() for path in folder.glob("node-*/*")}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("checkpoint-*", r"every checkpoint in .*node-0 is damaged"),
        ("rounds.jsonl", r"rounds\.jsonl lacks rounds that the checkpoint has done"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(tmp_path, pattern, message):
    stop(tmp_path, "commit", 0, 3, rounds=4)
    for path in tmp_path.glob(f"node-0/{pattern}"):
        path.write_bytes(b"")
    before = files_in(tmp_path)
    with pytest.raises(InputError, match=message):
        resume(tmp_path, rounds=4)
    assert files_in(tmp_path) == before


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    simulate(tmp_path, rounds=1)
    settings.save(settings.load(tmp_path).replace(model=plug("tied")), tmp_path)
    with pytest.raises(InputError, match="checkpoint was made with another model"):
        resume(tmp_path, rounds=1, model=plug("tied"))


@pytest.mark.parametrize("name", ["checkpoint-3", "rounds.jsonl", "model.safetensors"])
def test_a_full_disk_is_named_and_the_run_survives(tmp_path, undisturbed, name):
    real_open = Path.open

    def fills_up(path, mode="r", *arguments, **options):
        late = (path.parent / "checkpoint-2.safetensors").exists() or "model" in name
        if path.parent.name == "node-1" and name in path.name and late and mode[0] in "wa":
            with real_open(path, "ab") as file:
                file.write(b"part")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, mode, *arguments, **options)

    def save_file(state, path, metadata):
        path.write_bytes(safetensors.torch.save(state, metadata))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", fills_up)
        patch.setattr(safetensors.torch, "save_file", save_file)  # which writes past Python
        with pytest.raises(PeerflError, match=f"cannot write .*node-1/{name}.*No space left"):
            simulate(tmp_path, rounds=4)
    assert not list(tmp_path.glob("node-1/.*safetensors*"))
    assert resume(tmp_path, rounds=4) == undisturbed


def test_a_durable_store_syncs_the_records_that_its_checkpoints_need(tmp_path, monkeypatch):
    folder, synced = NodeFolder(tmp_path, 0), []
    folder.path.mkdir()
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    NodeStore(Config(), folder, durable=True).commit(make_record(0), lambda: {"w": torch.ones(1)})
    assert sorted(synced) == sorted(path.stat().st_ino for path in folder.path.iterdir())


def test_a_run_is_never_overwritten(tmp_path):
    simulate(tmp_path, rounds=1)
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="already holds a run; choose another --out"):
        simulate(tmp_path, rounds=1, seed=1)
    assert files_in(tmp_path) == before


def write_run(out, last_records, unfinished=(), **options):
    """A run of one round, with the given facts for each rank."""
    config = Config(out=out, nodes=len(last_records), rounds=1, **options)
    prepare(config, range(config.nodes))
    for rank, facts in enumerate(last_records):
        store = NodeStore(config, NodeFolder(out, rank))
        if facts is not None:
            store.commit(make_record(0, **facts), None)
        if rank not in unfinished:
            store.export({"w": torch.ones(1)})
    return summarise(out)


def picked(summary, *keys):
    return [summary[key] for key in keys]


def test_the_summary_is_over_the_honest_nodes(tmp_path):
    options = {"attack": "nan", "byzantine": 0.25}
    [liar] = Config(nodes=4, **options).attackers
    a, b, c = (rank for rank in range(4) if rank != liar)
    verdicts = {
        a: {b: "accepted", c: "accepted", liar: "accepted"},
        b: {a: "accepted", c: "rejected", liar: "rejected"},
        c: {a: "absent", b: "absent", liar: "absent"},
        liar: {a: "rejected", b: "rejected", c: "rejected"},
    }
    records = [
        {
            "accuracy": {a: 0.9, b: 0.8, c: 0.4, liar: 0.1}[rank],
            "bytes_sent": 10,
            "mixed": [j for j, verdict in verdicts[rank].items() if verdict == "accepted"],
            "neighbours": {str(j): meeting(v, "") for j, v in verdicts[rank].items()},
        }
        for rank in range(4)
    ]
    summary = write_run(tmp_path, records, **options)
    assert picked(summary, "status", "byzantine_nodes", "bytes_sent") == ["degraded", [liar], 30]
    assert summary["isolated_nodes"] == [c]
    assert picked(summary, "honest_accuracy", "worst_honest_accuracy") == pytest.approx([0.7, 0.4])
    assert picked(summary, "honest_accepted_rate", "byzantine_accepted_rate") == [0.75, 0.5]


def test_lost_nodes_are_named_and_never_averaged_in(tmp_path):
    records = [{"accuracy": 0.8, "loss": 2}, None, {"accuracy": 0.1}, {"skipped": True}]
    summary = write_run(tmp_path, records, unfinished=(1, 2))
    assert picked(summary, "status", "lost_nodes") == ["degraded", [1, 2]]
    assert picked(summary, "honest_accuracy", "worst_honest_accuracy") == [0.8, 0.8]
    assert summary["honest_loss"] == 2


def test_a_loss_that_overflowed_is_not_averaged_away(tmp_path):
    assert write_run(tmp_path, [{"loss": 0.1}, {"loss": None}])["honest_loss"] is None


def test_a_failed_run_has_measured_nothing(tmp_path):
    summary = write_run(tmp_path, [None, None], unfinished=(0, 1))
    keys = ("honest_accuracy", "worst_honest_accuracy", "bytes_sent", "honest_accepted_rate")
    assert picked(summary, "status", *keys) == ["failed", None, None, None, None]


def test_what_was_not_measured_is_null(tmp_path):
    result = simulate(tmp_path, rounds=4, eval_every=3, rule="local")
    assert [record["accuracy"] is None for record in result.records(0)] == [1, 1, 0, 0]
    summary = json.loads((tmp_path / "summary.json").read_text())
    keys = ("attack_success_rate", "byzantine_accepted_rate", "honest_accepted_rate")
    assert picked(summary, *keys) == [None, None, 0]


def test_records_stay_valid_json_under_non_finite_models(tmp_path):
    simulate(tmp_path, rounds=1, rule="balance", attack="nan", byzantine=0.34)
    lines = [path.read_text() for path in tmp_path.glob("node-*/rounds.jsonl")]
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    entries = [entry for record in records for entry in record["neighbours"].values()]
    assert [entry["distance"] for entry in entries].count(None) == 2


def test_tensorboard_has_what_the_records_have(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    records = simulate(tmp_path, nodes=2, eval_every=2, tensorboard=True).records(1)
    board = events.EventAccumulator(str(tmp_path / "node-1" / "tensorboard")).Reload()
    losses = {point.step: point.value for point in board.Scalars("loss")}
    assert losses == pytest.approx({1: records[1]["loss"], 2: records[2]["loss"]})
    assert "attack_success_rate" not in board.Tags()["scalars"]


def test_tensorboard_shows_a_round_once_though_a_resume_repeats_it(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"nodes": 2, "rounds": 5, "checkpoint_every": 2, "tensorboard": True}
    stop(tmp_path, "commit", 0, 3, **options)
    resume(tmp_path, **options)
    board = events.EventAccumulator(str(tmp_path / "node-1" / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("loss")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("kept", "finished", "message"),
    [
        ([0, 2, 3], True, "rounds.jsonl:2 is damaged: it holds round 2, where round 1 belongs"),
        ([0, 1, 1, 2, 3], True, "rounds.jsonl:3 is damaged"),
        ([0, 1, 2], True, "rounds.jsonl is damaged: it has 3 rounds, but 4 were done"),
        ([], True, "it has 0 rounds"),
        ([0, 1], False, "it has 2 rounds, but 3 were done"),
    ],
)
def test_cut_records_are_named_and_give_no_summary(tmp_path, kept, finished, message):
    simulate(tmp_path, nodes=2, rounds=4)
    folder = NodeFolder(tmp_path, 1)
    lines = list(folder.lines())
    folder.rounds.write_bytes(b"".join(lines[round] for round in kept))
    if not finished:
        folder.model.unlink()
    with pytest.raises(InputError, match=message):
        summarise(tmp_path)
    if kept != [0, 1, 2]:  # the checkpoint holds a copy of its own round's record
        with pytest.raises(InputError, match=r"rounds\.jsonl"):
            resume(tmp_path, nodes=2, rounds=4)


@pytest.mark.parametrize(
    ("histories", "status", "isolated"),
    [
        (["MMMM", "MMMM"], "complete", []),
        (["MAAM", "MMMA"], "complete", []),
        (["M---", "----"], "complete", []),
        (["MMMM", "MSSA"], "degraded", [1]),
        (["MA-A"], "degraded", [0]),
        (["AAAA", "---A"], "failed", [0, 1]),
    ],
)
def test_a_node_that_ended_alone_did_not_complete_its_run(tmp_path, histories, status, isolated):
    """In each round a node Met a neighbour, found it Absent, Skipped, or had none."""
    config = Config(out=tmp_path, nodes=3, rounds=4)
    prepare(config, range(len(histories)))
    for rank, history in enumerate(histories):
        store = NodeStore(config, NodeFolder(tmp_path, rank))
        for round, event in enumerate(history):
            verdict = {"M": "rejected", "A": "absent"}.get(event)
            neighbours = {"2": meeting(verdict, "")} if verdict else {}
            store.commit(make_record(round, skipped=event == "S", neighbours=neighbours), None)
        store.export({"w": torch.ones(1)})
    assert picked(summarise(tmp_path), "status", "isolated_nodes") == [status, isolated]


def test_a_node_without_a_checkpoint_does_not_take_the_others_back_to_the_start(tmp_path):
    simulate(tmp_path, rounds=4)
    for path in tmp_path.glob("node-1/*"):
        path.unlink()
    before = files_in(tmp_path), (tmp_path / "config.yaml").read_bytes()
    with pytest.raises(InputError, match="no checkpoint in common"):
        resume(tmp_path, rounds=4, timeout=5)
    assert (files_in(tmp_path), (tmp_path / "config.yaml").read_bytes()) == before
