"""What a node needs of a network."""

from typing import NoReturn, Protocol

from peerfl.network.step import Step


class Transport(Protocol):
    def starting_round(self, ours: int) -> int:
        """The round to start from, given the one that our checkpoint would have."""

    def require_link(self) -> None:
        """Waits for a first neighbour, and raises if all refuse us or stay away."""

    def should_skip(self, round: int, neighbours: list[int]) -> bool: ...

    def rendezvous(self, round: int, neighbours: list[int]) -> None:
        """Waits for the neighbours that take part in this round."""

    def send_and_receive(self, step: Step) -> None: ...

    def absences(self, neighbours: list[int]) -> dict[int, str]:
        """Why some of them gave no answer in this round, where that is known."""

    def leave(self, round: int) -> None: ...

    def close(self, linger: bool) -> None:
        """With `linger`, first lets the neighbours receive what we sent."""


class Unlinked:
    """For a resumed node with no round left, whose links a neighbour would catch only by luck."""

    def starting_round(self, ours: int) -> int:
        return ours

    def close(self, linger: bool) -> None:
        pass

    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError("a node with no round left has no links")

    require_link = should_skip = rendezvous = send_and_receive = absences = leave = _refuse
