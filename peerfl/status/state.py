"""What a run folder says of each node in it and of its neighbours, kept up to date."""

import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from peerfl.config import Config, settings
from peerfl.errors import InputError
from peerfl.results.ending import Ending
from peerfl.results.failures import read_failure
from peerfl.results.folder import RUN_LOCK, NodeFolder, Tail, is_held
from peerfl.results.links import Link, Links, read_links
from peerfl.results.membership import Membership, read_membership
from peerfl.results.record import Entry, Record, entries
from peerfl.results.totals import Totals

RECENT = 10  # rounds over which their length is averaged
ENDED = ("finished", "isolated", "diverged")
STATES = ("running", "frozen", *ENDED, "left", "failed", "stopped")
VERDICTS = ("accepted", "rejected", "absent")
STEPS = ("name", "port", "proxy", "certificate", "setting")  # of a call; these are named
Curve = dict[int, float]  # by round


@dataclass
class Neighbour:
    rank: int
    name: str = ""
    reachable: bool | None = None  # unknown, once our node has ended
    why: str = ""
    link: Link | None = None  # only members keep one
    verdicts: Counter[str] = field(default_factory=Counter)
    last: Entry | None = None
    last_round: int = 0
    trust: Curve = field(default_factory=dict)
    traffic: Counter[str] = field(default_factory=Counter)  # empty if the records do not say
    work_seconds: float | None = None  # in a round; known if its folder is here

    def add(self, round: int, entry: Entry) -> None:
        self.verdicts[entry["verdict"]] += 1
        self.last, self.last_round = entry, round
        if (trust := entry.get("trust")) is not None:
            self.trust[round] = trust
        if "bytes_sent" in entry and "bytes_received" in entry:
            self.traffic.update(sent=entry["bytes_sent"], received=entry["bytes_received"])


class NodeState:
    def __init__(self, folder: NodeFolder) -> None:
        self.folder, self.rank, self.tail = folder, folder.rank, Tail(folder)
        self.name, self.state, self.failure = f"node {folder.rank}", "stopped", ""
        self.scores: defaultdict[str, Curve] = defaultdict(dict)  # accuracy and loss
        self.metrics: defaultdict[str, Curve] = defaultdict(dict)
        self.latest: Record | None = None  # the last round in which anything was measured
        self.totals = Totals()
        self.membership: Membership | None = None  # only members keep one
        self.recorded_at: float | None = None
        self.neighbours: dict[int, Neighbour] = {}
        self._seconds: deque[dict[str, float]] = deque(maxlen=RECENT)

    @property
    def round_seconds(self) -> float | None:
        return fmean(sum(each.values()) for each in self._seconds) if self._seconds else None

    @property
    def wait_seconds(self) -> float | None:
        return fmean(each.get("wait", 0) for each in self._seconds) if self._seconds else None

    @property
    def idle_seconds(self) -> float | None:
        """The time since its last record, while it runs."""
        return max(time.time() - self.recorded_at, 0) if self.recorded_at and self.live else None

    @property
    def live(self) -> bool:
        return self.state in ("running", "frozen")

    def refresh(self, config: Config, run_is_held: bool) -> None:
        folder = self.folder
        if not folder.finished:
            self.state = _unfinished_state(folder, run_is_held)
        elif self.state not in ENDED or self.tail.done < config.total_rounds:
            self.state = Ending.of(config, folder).state
        self.failure = read_failure(folder).message if self.state == "failed" else ""
        for record in self.tail.read():
            self._add(record)
        self.recorded_at = folder.rounds.stat().st_mtime if self.tail.done else None
        links, self.membership = read_links(folder), read_membership(folder)
        if links:
            self.name = links.name
            for j, link in links.neighbours.items():
                self._neighbour(j).link = link
        for neighbour in self.neighbours.values():
            self._set_reachable(neighbour, links)

    def _neighbour(self, rank: int) -> Neighbour:
        if rank not in self.neighbours:
            self.neighbours[rank] = Neighbour(rank)
        return self.neighbours[rank]

    def _add(self, record: Record) -> None:
        self.totals.add(record)
        if not record["skipped"]:
            self._seconds.append(record["seconds"])
        scores = {"accuracy": record["accuracy"], "loss": record["loss"]}
        for curves, values in ((self.scores, scores), (self.metrics, record.get("metrics", {}))):
            for name, value in values.items():
                if value is not None:
                    curves[name][record["round"]], self.latest = value, record
        for j, entry in entries(record).items():
            self._neighbour(j).add(record["round"], entry)

    def _set_reachable(self, neighbour: Neighbour, links: Links | None) -> None:
        """Goes by the link if the node keeps one, or else by their last round together."""
        link, last, when = neighbour.link, neighbour.last, f"in round {neighbour.last_round + 1}"
        neighbour.name = link.name if link else f"node {neighbour.rank}"
        if links and self.live and _is_from_an_earlier_start(self.folder):
            reached, why = None, "our node is starting"
        elif link and link.reachable:
            reached, why = True, link.why if self.live else "linked until our node ended"
        elif link:
            reached, why = False, f"{link.step}: {link.why}" if link.step in STEPS else link.why
        elif last and last["verdict"] == "absent":
            reached, why = False, f"{last['reason']} {when}"
        else:
            reached, why = True, f"answered {when}"
        neighbour.reachable, neighbour.why = reached if self.live else None, why


def _unfinished_state(folder: NodeFolder, run_is_held: bool) -> str:
    if folder.error.exists():
        return "failed"
    if folder.running or run_is_held:  # a simulation holds only the run
        return "frozen" if folder.frozen.exists() else "running"
    return "left" if folder.left.exists() else "stopped"


def _is_from_an_earlier_start(folder: NodeFolder) -> bool:
    with suppress(FileNotFoundError):
        return folder.links.stat().st_mtime < folder.pid.stat().st_mtime
    return False


class RunState:
    """The state of the nodes in a run folder. `refresh` reads only the new records."""

    def __init__(self, out: Path, rank: int | None = None) -> None:
        self.out, self._only = out, rank
        self._all: dict[int, NodeState] = {}
        self.refresh()
        if rank is not None and not self.nodes:
            raise InputError(f"{out} has no folder of node {rank}")

    @property
    def nodes(self) -> list[NodeState]:
        return [node for node in self._all.values() if self._only in (None, node.rank)]

    def refresh(self) -> None:
        self.config = settings.load(self.out)
        try:
            self._refresh_nodes()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        for node in self._all.values():
            for j in node.neighbours.keys() & self._all.keys():
                _add_from_its_folder(node.neighbours[j], self._all[j])

    def _refresh_nodes(self) -> None:
        known = {rank: node for rank, node in self._all.items() if not node.tail.was_cut}
        folders, held = NodeFolder.all_in(self.out), is_held(self.out / RUN_LOCK)
        self._all = {each.rank: known.get(each.rank) or NodeState(each) for each in folders}
        for node in self._all.values():
            node.refresh(self.config, held)


def _add_from_its_folder(neighbour: Neighbour, itself: NodeState) -> None:
    """Adds what a neighbour's own folder tells, where that is here too."""
    if itself.round_seconds is not None:
        neighbour.work_seconds = itself.round_seconds - (itself.wait_seconds or 0)
    if neighbour.link is None and neighbour.reachable is not None and itself.state != "running":
        neighbour.reachable, neighbour.why = False, f"{itself.state}, by its own folder"
