"""What the mesh needs of a channel: bytes of an agreed size, moved to an authenticated neighbour.

A channel knows nothing of deadlines. The mesh ends a wait by closing the link.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from peerfl.network.presence import MEETING, stage_of

Transfer = Any  # a message under way, which only its link looks into


class Status(NamedTuple):
    """What a node says of itself, as a heartbeat and whenever it moves on."""

    stage: int
    invitation: int  # the last round whose exchange it has committed to on this link
    blocked: bool  # whether it is itself waiting for a neighbour

    @property
    def is_valid(self) -> bool:
        return self.blocked in (0, 1) and stage_of(self.invitation, MEETING) <= self.stage


class Link(Protocol):
    """One edge. It is in step or closed, so nothing late is taken for a later round's."""

    closed: bool
    invitation: int
    their_invitation: int

    @property
    def fault(self) -> str | None:
        """What the neighbour did, if we closed the link for that. It completes "it ..."."""

    @property
    def moved(self) -> int:
        """Bytes known to have crossed, either way; 0 if the channel cannot tell."""

    @property
    def streaming(self) -> bool:
        """Whether a message has begun to cross, and neither end has cause to pause."""

    def tell(self, stage: int, blocked: bool) -> None:
        """Sends our status. Never waits."""

    def statuses(self) -> Iterator[Status]:
        """Theirs, until the link ends."""

    def send(self, tensor: Tensor) -> Transfer:
        """Never waits. The tensor must not change until the transfer has been waited for."""

    def receive(self, buffer: Tensor) -> Transfer:
        """Lets the neighbour send a message of just this size. Never waits."""

    def wait(self, transfer: Transfer) -> bool:
        """Whether a send or receive completed. If not, the link is closed."""

    def close(self, fault: str | None = None) -> None:
        """Safe from any thread, and wakes whoever waits. `fault` is what the neighbour did."""


Serve = Callable[[int, Link], None]
Refuse = Callable[[int, str], None]


class Channel(Protocol):
    """Keeps a link open to every contact."""

    is_remote: bool  # whether a failure of the network could cut its links

    def start(self, serve: Serve, refuse: Refuse) -> None:
        """`serve(rank, link)` runs in the link's own thread, for as long as the link lasts.

        `refuse(rank, reason)` says that a neighbour need not be waited for until it is linked.
        """

    def name(self, rank: int) -> str:
        """How the log speaks of a neighbour."""

    def diagnosis(self) -> str:
        """The likeliest cause, if no link has formed."""

    def stop(self) -> None:
        """No new link is begun after this."""

    def join(self) -> None:
        """Waits for the channel's threads, once its links are closed."""
