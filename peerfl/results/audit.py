"""Checks the chain, the seal and the countersignatures of node folders. No torch is imported.

A folder may come from anywhere, so whatever is wrong in it becomes a finding, and no exception.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.results.journal import SEALED, Chain, Seal, file_digest
from peerfl.results.model_digest import model_digest
from peerfl.results.record import Countersignature, Record, Sent, entries, parse_record
from peerfl.results.signing import Identity, Purpose, parse_certificate, run_digest, split_line
from peerfl.support.files import MAX_BYTES

Members = Sequence[Identity]  # by rank


class History:
    """One file of records: what is wrong with it, and what its sound records say."""

    def __init__(self, path: Path, owner: Identity | None) -> None:
        """Without an `owner`, signatures are not checked."""
        self.path, self.chain, self._owner = path, Chain(), owner
        self.faults: list[str] = []
        self.signed_from: int | None = None
        self.last: Record | None = None
        self.times: list[str] = []  # the first and the last
        self.links: dict[int, str] = {}  # what each record with countersignatures links to
        self.bytes_sent = Counter[int]()
        self.models_sent: dict[int, list[tuple[int, Sent]]] = defaultdict(list)  # with the round
        self.fingerprints: dict[int, set[str]] = defaultdict(set)
        self.has_open_line = False  # the last, which may still be under way
        self._rounds: list[int] = []  # by line
        if path.is_file():
            with path.open("rb") as file:
                for line in file:
                    self.has_open_line = not line.endswith(b"\n")
                    if not self.has_open_line:
                        self._read(line)
        self.faults += self._misplaced()

    @property
    def rounds(self) -> int:
        """How many the file goes up to, whatever it lacks on the way."""
        return max(self._rounds, default=-1) + 1

    def _read(self, line: bytes) -> None:
        due = self._rounds[-1] + 1 if self._rounds else 0
        follows_sound, record = self.last is not None or not self._rounds, _parse(line, self.path)
        if fault := self._flaw(line, record, due):
            record = None
        elif record and "chain" in record and record["round"] == due and follows_sound:
            fault = self._broken_link(record)
        if fault:
            self.faults.append(f"{self.path}:{len(self._rounds) + 1}: {fault}")
        self._rounds.append(record["round"] if record else due)
        if self.signed_from is None and split_line(line):
            self.signed_from = self._rounds[-1]
        self.last = record
        self.chain.add(line)
        if record:
            self._count(record)

    def _flaw(self, line: bytes, record: Record | None, due: int) -> str | None:
        if record is None:
            return "not a record of a round"
        if not split_line(line):
            was_signed = self.signed_from is not None or record.keys() & {"chain", "audit"}
            return f"the record of round {due} has lost its signature" if was_signed else None
        run = record["chain"]["run"] if "chain" in record else ""
        if self._owner and not _is_genuine(line, "record", run, self._owner):
            return f"the record of round {due} was edited, or is not this site's"
        return None

    def _broken_link(self, record: Record) -> str | None:
        if record["chain"]["previous"] == self.chain.head:
            return None
        if self.signed_from is None:
            return f"the records before round {record['round']} were edited, or lost signatures"
        return f"round {record['round']} does not follow the record before it; one was replaced"

    def _misplaced(self) -> Iterator[str]:
        for number, (before, round) in enumerate(pairwise(self._rounds), 2):
            if round < before:
                yield f"{self.path}:{number}: reordered: round {round} comes after round {before}"
        for before, round in pairwise([-1, *sorted(self._rounds)]):
            if round == before:
                yield f"{self.path}: the record of round {round} is there twice"
            elif round > before + 1:
                yield _dropped(self.path, before + 1, round)

    def _count(self, record: Record) -> None:
        self.bytes_sent.update({j: e.get("bytes_sent", 0) for j, e in entries(record).items()})
        if "chain" in record:
            self.times[1:] = [record["chain"]["time"]]
        if "chain" in record and "audit" in record:
            for sent in record["audit"]["sent"]:
                self.models_sent[sent["to"]].append((record["round"], sent))
            for each in record["audit"]["certificates"]:
                self.fingerprints[each["rank"]].add(each["fingerprint"])
            if "signatures" in record["audit"]:
                self.links[record["round"]] = record["chain"]["previous"]


class Audit:
    """One node's folder. `faults` name what was altered, and `cautions` what cannot be told.

    With `members`, the certificates must be theirs. Without, the folder is taken at its word.
    """

    def __init__(self, folder: NodeFolder, config: Config, members: Members | None = None) -> None:
        self.folder, self.rank = folder, folder.rank
        self.faults: list[str] = []
        self.cautions: list[str] = []
        self.is_sealed = False
        self.absent: list[str] = []  # sealed files, which a site need not share
        self.model: str | None = None  # the final model's digest
        self.signatures: list[tuple[Identity, Countersignature]] = []  # of any final model
        self.final_round = -1  # in which they were given
        try:
            self._check(config, members)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    @property
    def is_signed(self) -> bool:
        return self.history.signed_from is not None

    @property
    def signers(self) -> list[Identity]:
        """The sites that signed the final model's digest."""
        found = (site for site, each in self.signatures if each["model"] == self.model)
        return sorted(found, key=lambda site: site.rank)

    def _check(self, config: Config, members: Members | None) -> None:
        folder = self.folder
        certificate = parse_certificate(_read(folder.certificate))
        self.owner = Identity(self.rank, "", certificate) if certificate else None
        self.history = final = History(folder.rounds, self.owner)
        self.faults += final.faults
        if folder.model_history != folder.rounds:
            final = History(folder.model_history, self.owner)
            self.faults += final.faults
            self.cautions.append(
                f"{folder.path} was resumed, and its model is the earlier one. Until it finishes, "
                f"the end of its records, config.yaml, {' and '.join(SEALED)} are not checked"
            )
        if not self.owner and (self.is_signed or folder.seal.exists()):
            self.faults.append(f"{folder.certificate} is missing or damaged")
        elif self.owner and not (self.is_signed or folder.seal.exists()):
            self.cautions.append(f"{folder.path} has a certificate, but no signed record")
        self._check_signatures(final)
        self._check_seal(final, run_digest(config))
        if members is not None:
            self.faults += self._strangers(members)

    def _check_signatures(self, final: History) -> None:
        if not ((last := final.last) and "chain" in last and "audit" in last):
            return
        self.final_round = last["round"]
        for each in last["audit"].get("signatures", []):
            certificate = parse_certificate(each["certificate"].encode())
            site = Identity(each["rank"], each["name"], certificate) if certificate else None
            said = (last["round"], each["model"], each["previous"], bytes.fromhex(each["signed"]))
            if site and site.countersignature(last["chain"]["run"], *said):
                self.signatures.append((site, each))
            else:
                self.faults.append(f"{final.path}: node {each['rank']}'s signature is not genuine")
        self.model = next((e["model"] for s, e in self.signatures if s.rank == self.rank), None)

    def _check_seal(self, final: History, run: str) -> None:
        folder = self.folder
        if not folder.seal.exists():
            # Only a run that began unsigned can have a model from before there were seals.
            was_signed = final.signed_from is not None or self.history.signed_from == 0
            if was_signed and folder.model.exists():
                self.faults.append(f"{folder.seal} is missing, though the run has its model")
            elif self.is_signed:
                self.cautions.append(
                    f"{folder.path} has not finished, so records cut from its end would not show"
                )
            return
        if not self.owner:
            return
        if not (seal := _parse_seal(_read(folder.seal), self.owner)):
            self.faults.append(f"{folder.seal} was edited, or is not this site's")
            return
        if final.chain.head != seal.previous == self.history.chain.head:
            self.faults.append(
                f"{folder.seal} is not that of {final.path.name}. If the node stopped while it "
                "was storing its model, --resume completes it"
            )
            return
        self.is_sealed = final is self.history
        if self.is_sealed and seal.run != run:
            self.faults.append(
                f"{folder.seal} is of another run than the config.yaml here; "
                "if a resume changed --run-id, put the earlier one back in that file"
            )
        if final.chain.length and final.signed_from is None:
            self.faults.append(f"{final.path} has lost its signatures, which the seal attests")
        elif final.rounds < seal.rounds:
            self.faults.append(_dropped(final.path, final.rounds, seal.rounds))
        elif not final.faults and final.chain.head != seal.previous:
            self.faults.append(f"{final.path} does not end with the record that was sealed")
        elif final.has_open_line:
            self.faults.append(f"{final.path} goes on after the record that was sealed")
        elif not final.faults and (rounds := folder.model_rounds) != seal.rounds:
            self.faults.append(
                f"{folder.path} gives the model {rounds} rounds, but {seal.rounds} were sealed"
            )
        self._check_files(seal)

    def _check_files(self, seal: Seal) -> None:
        model = self.folder.model
        # An extension writes the other files anew before it has a model.
        for name in (model.name, *(SEALED if self.is_sealed else ())):
            path = self.folder.path / name
            if not path.exists():
                self.absent += [name] if name in seal.files else []
            elif not path.is_file() or file_digest(path) != seal.files.get(name):
                self.faults.append(f"{path} was replaced: it is not the file that was sealed")
        if model.is_file():
            signed, self.model = self.model, model_digest(model, seal.personal)
            if signed and signed != self.model and not self.faults:
                self.cautions.append(f"{model} was changed after the sites had signed, and sealed")

    def _strangers(self, members: Members) -> Iterator[str]:
        if not self.is_signed and (self.history.rounds or self.folder.model.exists()):
            yield f"{self.folder.path} is unsigned, so no member vouches for it"
        named = {(j, each) for j, found in self.history.fingerprints.items() for each in found}
        sites = [site for site, _ in self.signatures] + ([self.owner] if self.owner else [])
        named |= {(site.rank, site.fingerprint) for site in sites}
        for rank, fingerprint in sorted(named):
            if rank >= len(members) or members[rank].fingerprint != fingerprint:
                yield (
                    f"{self.folder.path} has a certificate for node {rank}, {fingerprint}, "
                    "which the members file does not list there"
                )


def compare(audits: Iterable[Audit]) -> None:
    """Adds to each audit what the other folders show of it."""
    by_rank = {audit.rank: audit for audit in audits}
    for witness in by_rank.values():
        for site, said in witness.signatures:
            if (audit := by_rank.get(site.rank)) is None or audit is witness:
                continue
            ours, theirs, round = audit.folder.path, witness.folder.path, witness.final_round
            if not audit.is_signed:
                audit.faults.append(f"{ours} has lost its signatures: {theirs} holds one of them")
            elif audit.owner and audit.owner.fingerprint != site.fingerprint:
                audit.faults.append(f"{ours} is signed with another key than {theirs} knew it by")
            # A site may honestly repeat its last rounds after a crash, or go on to an extension.
            elif audit.history.links.get(round) != said["previous"] and not audit.faults:
                audit.cautions.append(
                    f"{ours} does not hold the history that it signed for {theirs} in round "
                    f"{round}: it was resumed or rewritten since, or is of another run"
                )


def _read(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_BYTES)


def _parse(line: bytes, path: Path) -> Record | None:
    """The record, whichever round it is of."""
    try:
        record = parse_record(line, from_json(line)["round"], path)
    except (InputError, ValueError, LookupError, TypeError):
        return None
    return record if record["round"] >= 0 else None


def _parse_seal(line: bytes, owner: Identity) -> Seal | None:
    try:
        seal = Seal.model_validate_json(line)
    except ValidationError:
        return None
    return seal if _is_genuine(line, "seal", seal.run, owner) else None


def _is_genuine(line: bytes, purpose: Purpose, run: str, owner: Identity) -> bool:
    parts = split_line(line)
    return parts is not None and owner.has_signed(purpose, run, *parts)


def _dropped(path: Path, first: int, stop: int) -> str:
    if stop == first + 1:
        return f"{path}: the record of round {first} was dropped"
    return f"{path}: the records of rounds {first} to {stop - 1} were dropped"
