"""A node's outgoing side: what its neighbours are shown."""

from typing import NamedTuple

from torch import Tensor

from peerfl.defense.base import Context, TrainingStats
from peerfl.defense.update import Update
from peerfl.protocol.codec import Codec, Request


class Shown(NamedTuple):
    """A model, with a sketch that need not be its own."""

    model: Tensor
    sketch: Tensor | None = None


class Sender:
    """Shows everyone the truth. A simulated attacker overrides it."""

    phase = "screen"  # under which the time of `show` is recorded
    reciprocates = True  # whether it heeds --reciprocal

    @property
    def studies_models(self) -> bool:
        """Whether it pulls whole models for `observe`, whatever the budget."""
        return False

    def show(self, own: Context, neighbours: list[int]) -> dict[int, Shown]:
        return dict.fromkeys(neighbours, Shown(own.w))

    def serve(self, rank: int, shown: Tensor, codec: Codec, request: Request) -> Tensor:
        """The model from which a neighbour's request is answered, where `show` gave `shown`."""
        return shown

    def buffers(self, own: Context, buffers: Tensor) -> Tensor:
        return buffers

    def work(self, own: Context) -> TrainingStats:
        return own.work

    def observe(self, rank: int, update: Update) -> None:
        """Told of each well-formed update that the node pulls."""

    def end_round(self, own: Context) -> None:
        """Told after the mix."""
