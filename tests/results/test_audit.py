"""Members' signed records: what verifies, and how each alteration is named."""

import hashlib
import json
import shutil
from unittest.mock import patch

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from safetensors.torch import load_file, save_file

from peerfl import build
from peerfl.config import Config, settings
from peerfl.export.card import model_card
from peerfl.learning.replica import Replica
from peerfl.network.members import read_members
from peerfl.protocol.digests import digest_of
from peerfl.results.audit import Audit
from peerfl.results.folder import NodeFolder
from peerfl.results.journal import SignedJournal
from peerfl.results.model_digest import model_digest
from peerfl.results.signing import Signer, run_digest
from scripts.federation import Federation
from tests.support import memory, scripted
from tests.support.harness import TASK, blank_charts, fault, records
from tests.support.tables import command

pytestmark = pytest.mark.slow


class Members(memory.Network):
    """Three members in memory, who share one run folder."""

    def __init__(self, folder, **options):
        super().__init__(folder / "run")
        self.federation = Federation(folder)
        for rank in range(3):
            self.federation.add(f"127.0.0.1:{rank + 1}")  # which nobody dials
        self.plan(3, **{"rounds": 4, "compare_alone": False} | options)

    def start(self, *ranks, **changes):
        for rank in ranks or range(3):
            super().start(rank, rank=rank, **self.federation.options(rank) | changes)

    def _connect(self, config, *rest):
        mesh, topology = super()._connect(config, *rest)
        mesh.identity = lambda rank: read_members(config.members)[rank].identity
        mesh.attendance = lambda: (mesh.met(), len(mesh.stages()), 2)
        return mesh, topology

    def audit(self, status=0):
        return command("audit", self.out, "--members", self.federation.path, status=status)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    with Members(folder, model=TASK["model"], rule="fedavg", rounds=2, settle="auto") as network:
        network.start()
        assert network.finish() == [0, 1, 2]
    return network


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "run")


def rewrite(run, change):
    path = NodeFolder(run, 0).rounds
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def stripped(line, keys=("signature", "chain", "audit")):
    return json.dumps({k: v for k, v in json.loads(line).items() if k not in keys}).encode() + b"\n"


def test_the_records_are_as_the_reference_describes_them(finished):
    folder, members = NodeFolder(finished.out, 1), read_members(finished.federation.path)
    key, previous = (
        x509.load_pem_x509_certificate(folder.certificate.read_bytes()).public_key(),
        b"",
    )
    run = hashlib.sha256(b'[null, 0, 2.0, 1.0, 0.5, 1000, 42, "fedavg"]').hexdigest()
    for line in folder.lines():
        record = json.loads(line)
        r, s = (int(record["signature"][at : at + 64], 16) for at in (0, 64))
        message = f"peerfl/1 record {run} 1\n".encode() + line.rpartition(b', "signature"')[0]
        key.verify(utils.encode_dss_signature(r, s), message, ec.ECDSA(hashes.SHA256()))
        assert record["chain"]["previous"] == hashlib.sha256(previous).hexdigest()
        certificates = [tuple(each.values()) for each in record["audit"]["certificates"]]
        assert certificates == [(j, members[j].fingerprint) for j in (0, 2)]
        previous = line
    # A round that only mixes sends what the round before it kept.
    before, settling = finished.records(1)[1:3]
    sent = {(each["to"], each["digest"]) for each in settling["audit"]["sent"]}
    assert sent == {(j, before["audit"]["kept"]) for j in (0, 2)}
    weights = load_file(folder.model)
    vector = b"".join(weights[name].numpy().tobytes() for name in scripted.model().state_dict())
    assert record["audit"]["kept"] == hashlib.sha256(vector).hexdigest()

    said = finished.audit()
    signers = "signed by alpha (node 0), beta (node 1), gamma (node 2)"
    assert said.count(f"final model {record['agreement']['digest']}, {signers}") == 3
    total = sum(each["neighbours"]["2"]["bytes_sent"] for each in finished.records(1))
    assert f"sent to gamma (node 2): {total:,} bytes" in said and "Note" not in said
    assert before["audit"]["kept"] in command("audit", finished.out, "--models")


ALTERATIONS = {
    ":2: the record of round 1 was edited": lambda x: [
        x[0],
        x[1].replace(b"false", b"true"),
        *x[2:],
    ],
    "the record of round 0 was dropped": lambda x: x[1:],
    "rounds 2 to 3 were dropped": lambda x: x[:2] + x[4:],
    "the record of round 13 was dropped": lambda x: x[:-1],
    "rounds 0 to 13 were dropped": lambda x: [],
    ":3: reordered: round 1 comes after round 2": lambda x: [x[0], x[2], x[1], *x[3:]],
    "round 1 is there twice": lambda x: x[:2] + x[1:],
    ":2: not a record": lambda x: [x[0], b"\xff[\n", *x[2:]],
    "round 13 has lost its signature": lambda x: [*x[:-1], stripped(x[-1])],
    "before round 1 were edited, or lost": lambda x: [stripped(x[0]), *x[1:]],
    "has lost its signatures, which the seal": lambda x: map(stripped, x),
    "goes on after the record that was sealed": lambda x: [*x, stripped(x[-1]).strip()],
}


@pytest.mark.parametrize("words", ALTERATIONS)
def test_an_altered_record_is_named_by_the_audit_and_the_merge(run, words):
    rewrite(run, ALTERATIONS[words])
    said = command("audit", run, status=1)
    assert words in said and all("node-0" in x for x in said.splitlines() if "FAILED" in x)
    assert words in command("report", run, "--merge", "--to", run.parent / "all", status=2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.safetensors", "model.safetensors was replaced"),
        ("seal.json", "seal.json was edited"),
        ("certificate.pem", "certificate.pem is missing or damaged"),
    ],
)
def test_a_replaced_file_is_named(run, name, words):
    (run / "node-0" / name).write_bytes(b"\xff" * 20)
    assert words in command("audit", run, status=1)


def test_a_folder_that_only_claims_to_be_resumed_hides_no_alteration(run):
    (folder := NodeFolder(run, 0)).reopen()
    assert "privacy.json are not checked" in command("audit", run)
    (folder.path / "reopened.json").write_text('{"rounds": 3}')
    assert "gives the model 3 rounds, but 14" in command("audit", run, status=1)
    folder.seal.unlink()
    folder.model_history.write_text("")
    assert "seal.json is missing" in command("audit", run, status=1)


def test_an_extension_that_stopped_while_it_was_sealed_is_told_to_resume(run):
    (folder := NodeFolder(run, 0)).reopen()
    folder.model_history.write_bytes(b"".join(list(folder.lines())[:5]))
    said = command("audit", run, status=1)
    assert "--resume completes it" in said and "dropped" not in said


def test_a_model_with_impossible_offsets_is_a_finding(run):
    tensor = {"dtype": "F32", "shape": [], "data_offsets": [-999, 0]}
    header = json.dumps({"w": tensor}).encode()
    NodeFolder(run, 0).model.write_bytes(len(header).to_bytes(8, "little") + header)
    assert "was replaced" in command("audit", run, status=1)


def test_a_card_claims_no_more_of_privacy_than_the_folder_shows(run, finished):
    folder, config = NodeFolder(run, 0), settings.load(run)

    def card(**spent):
        return model_card(config, Audit(folder, config), {"status": "complete"} | spent)

    signer = build.make_signer(config.replace(**finished.federation.options(0)))
    config = config.model_copy(update={"epsilon": 3.0})  # another site's, as after a merge
    assert "rows: none." in card() and "epsilon" not in card()
    (ledger := folder.path / "privacy.json").write_text("{}")
    SignedJournal(folder, signer).seal(folder.model, ())
    assert "ε = 1 at δ = 0.1." in card(epsilon=1, delta=0.1)
    ledger.unlink()
    assert "rows: not known" in card()
    folder.reopen()
    assert "δ = 0.1, by a ledger that no seal covers" in card(epsilon=1, delta=0.1)


def test_stripping_shows_in_a_missing_seal_a_neighbours_folder_or_the_members_file(run, finished):
    folder = NodeFolder(run, 0)
    folder.seal.unlink()
    assert "seal.json is missing" in command("audit", run, status=1)
    folder.certificate.unlink()
    rewrite(run, lambda lines: map(stripped, lines))
    assert "node-1 holds one of them" in command("audit", run, status=1)
    for rank in (1, 2):
        shutil.rmtree(run / f"node-{rank}")
    assert "14 records, unsigned" in command("audit", run)
    assert "is unsigned" in command("audit", run, "--members", finished.federation.path, status=1)


def test_a_history_that_is_signed_anew_shows_against_the_members_or_the_neighbours(run, finished):
    folder, config = NodeFolder(run, 0), settings.load(run)

    def sign_anew(federation):
        originals = records(finished.out, 0)
        folder.rounds.write_text("")
        journal = SignedJournal(folder, build.make_signer(config.replace(**federation.options(0))))
        lines = [journal.line(json.loads(stripped(json.dumps(each)))) for each in originals]
        folder.rounds.write_text("".join(lines))
        journal.seal(folder.model, ())

    sign_anew(finished.federation)
    assert "does not hold the history that it signed" in command("audit", run)
    (forger := Federation(run.parent)).add(None)
    sign_anew(forger)
    assert "signed with another key" in command("audit", run, status=1)
    assert not Audit(folder, config).faults
    pinned = [each.identity for each in read_members(finished.federation.path)]
    assert "members file does not list" in Audit(folder, config, pinned).faults[0]


def test_a_signature_holds_for_one_purpose_run_and_rank(finished, run):
    signer = build.make_signer(Config(**finished.federation.options(0)))
    signature, site = signer._sign("record", b"text"), signer.identity
    assert site.has_signed("record", signer.run, b"text", signature)
    assert not site.has_signed("seal", signer.run, b"text", signature)
    assert not site.has_signed("record", run_digest(Config(run_id="other")), b"text", signature)
    assert not type(site)(1, "", site.certificate).has_signed(
        "record", signer.run, b"text", signature
    )
    settings.write(settings.load(run).replace(run_id="other"), run)
    said = command("audit", run, status=1)
    assert "of another run" in said and "--run-id" in said


def test_a_merge_verifies_without_the_models_and_an_export_has_a_card(run, finished, tmp_path):
    command("export", run, "--rank", 1, "--to", tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    for each in read_members(finished.federation.path):
        assert f"`{each.name}` (node {each.rank}), certificate `{each.fingerprint}`" in card
    assert "Model: `scripted.py:model`" in card and "rule: `fedavg`" in card and "/" not in card
    assert f"`loss`: {finished.records(1)[-1]['loss']:.4g}" in card

    NodeFolder(run, 0).model.unlink()
    with blank_charts():
        assert "Warning" not in command("report", run, "--merge", "--to", tmp_path / "all")
    said = command("audit", tmp_path / "all", "--members", finished.federation.path)
    assert "model.safetensors was sealed, but is not here" in said

    model = NodeFolder(run, 1).model
    save_file({name: 2 * value for name, value in load_file(model).items()}, model)
    assert "was replaced" in command("export", run, "--rank", 1, "--to", tmp_path / "b", status=2)


def test_users_text_in_a_card_is_no_markup(run):
    config = settings.load(run)
    config = config.model_copy(update={"target": "``<b>\n# [a](b)"})
    card = model_card(config, Audit(NodeFolder(run, 0), config), {"status": "complete"})
    assert "\n- target: ``` ``<b>\\n# [a](b) ```\n" in card


def test_a_crash_a_rejoining_and_an_extension_verify(tmp_path):
    with Members(tmp_path, rounds=12, settle=1, checkpoint_every=2, timeout=1) as network:
        network.schedule(fault(2, 3, "mix", "kill"), pace=1)
        network.start()
        network.until(lambda: network.nodes[0].round >= 7)
        assert "node-2 has not finished" in network.audit()
        # The dead node's thread still holds its folder's lock.
        (network.out / "node-2/.lock").unlink()
        network.nodes[2] = memory.Process(2, network.scheduler)
        network.start(2, resume=True)
        assert network.finish() == [0, 1, 2]
        assert any(each["skipped"] for each in network.records(2))
        assert "Note" not in network.audit()
        assert ", catch-up: " in command("audit", network.out, "--models")

        network.schedule(fault(0, 13, "sketch", "hold"))
        network.start(resume=True, rounds=14, horizon=12)
        network.until(network.fired)
        assert "its model is the earlier one" in network.audit()
        network.released.add("hold")
        assert network.finish() == [0, 1, 2]
        said = network.audit()
        assert said.count("15 records, signed\n") == 3 and "Note" not in said


def test_a_bad_or_missing_signature_is_left_out_and_the_run_ends(tmp_path):
    sign = Signer.sign_model

    def misbehave(signer, round, *rest):
        if signer.identity.rank == 2:
            network._act(network.nodes[2], "freeze")
        return sign(signer, round + signer.identity.rank, *rest)  # beta's is of another round

    with Members(tmp_path, rounds=1) as network, patch.object(Signer, "sign_model", misbehave):
        network.start()
        assert network.finish() == [0, 1]
        said = network.audit().partition("beta (node 1): 1 records")[0]
    assert "signed by alpha (node 0)\n" in said and said.count("gave no valid signature") == 2


def test_a_models_file_has_the_digest_of_the_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(3))
    model.register_buffer("émpty", torch.zeros(0, 2, dtype=torch.bool))
    model.tied = model[0]
    replica = Replica(model, personal=["1.bias"])
    save_file(replica.state(), path := tmp_path / "model")
    assert (
        model_digest(path, replica.personal) == digest_of(replica).hex() != model_digest(path, ())
    )
