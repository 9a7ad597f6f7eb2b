"""Whether a node that got through its rounds has a model to rely on, going by its records."""

from collections.abc import Iterable
from typing import Self

from peerfl.config import Config
from peerfl.results.folder import NodeFolder
from peerfl.results.record import Record

IN_A_ROW = 2  # one round alone is what a neighbour's resume may cost


class Ending:
    def __init__(self, config: Config, records: Iterable[Record] = (), since: int = 0) -> None:
        """The rounds before `since` count only for whether an attacker was the cause."""
        self._attackers, self._training_rounds, self._since = config.attackers, config.rounds, since
        self._met = self._poisoned = self._ever_undone = False
        self._trained = self._undone = 0
        self._alone = self._diverging = 0  # rounds in a row
        for record in records:
            self.add(record)

    @classmethod
    def of(cls, config: Config, folder: NodeFolder) -> Self:
        """The ending of the rounds that went into the folder's model."""
        return cls(config, folder.model_records())

    def add(self, record: Record) -> None:
        self._ever_undone |= record["diverged"]
        if not self._ever_undone and self._attackers.intersection(record["mixed"]):
            self._poisoned = True
        if record["round"] < self._since:
            return
        if any(entry["verdict"] != "absent" for entry in record["neighbours"].values()):
            self._met, self._alone = True, 0
        elif record["neighbours"] or record["skipped"]:
            self._alone += 1
        if not record["skipped"] and record["round"] < self._training_rounds:
            self._trained += 1
            self._undone += record["diverged"]
            self._diverging = self._diverging + 1 if record["diverged"] else 0

    @property
    def always_alone(self) -> bool:
        """Whether it had neighbours, and never met one."""
        return self._alone > 0 and not self._met

    @property
    def ended_alone(self) -> bool:
        return self._alone >= IN_A_ROW or self.always_alone

    @property
    def diverged(self) -> bool:
        """Whether it undid half its rounds, or the last ones, with no attacker to blame."""
        lasting = 2 * self._undone >= self._trained > 0 or self._diverging >= IN_A_ROW
        return lasting and not self._poisoned

    @property
    def state(self) -> str:
        return "diverged" if self.diverged else "isolated" if self.ended_alone else "finished"

    @property
    def flaw(self) -> str | None:
        if self.diverged:
            return "its training diverged"
        if self.always_alone:
            return "it met none of its neighbours"
        return "it ended alone" if self.ended_alone else None
