"""How a model is asked for, written on the wire, and read back as an update."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense.base import Rule
from peerfl.defense.update import Dense, Update
from peerfl.learning.replica import Replica

Request = tuple[float, ...]  # what a receiver asks for, from which both sides know the size


@dataclass
class Received:
    update: Update | None  # None if all of it is noise
    buffers: Tensor
    places: Tensor | None = None  # those of the buffers that the neighbour supplied, unless all
    complete: bool = True  # whether none of it is noise
    record: dict[str, float] = field(default_factory=dict)


def narrow(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """The vector in `dtype`, saturated, so that a large finite value does not become infinite."""
    if vector.dtype == dtype:
        return vector
    largest = torch.finfo(dtype).max
    return vector.to(dtype).clamp_(-largest, largest)


class Codec:
    """One round's messages: whole models, in the `--wire-dtype`. A subclass writes fewer bytes."""

    whole: Request = ()  # asks for a whole model; all requests have its length

    def __init__(self, config: Config, round: int, replica: Replica) -> None:
        self.config, self.replica = config, replica
        self.dtype: torch.dtype = getattr(torch, config.wire_dtype)  # of a message

    def requests(
        self, rule: Rule, ranks: set[int], sketches: dict[int, Tensor], limited: bool
    ) -> dict[int, Request]:
        """What to ask of these neighbours, within the budget if `limited`. Some may be left out."""
        return dict.fromkeys(ranks, self.whole)

    def is_valid(self, request: Request) -> bool:
        """Whether an honest neighbour could have made this request."""
        return True

    def mask(self, request: Request) -> Tensor | None:
        """Which parameters a request asks for, if requests name any."""
        return None

    def nbytes(self, request: Request) -> int:
        return len(self.replica.vector) * self.dtype.itemsize

    def encode(self, request: Request, model: Tensor, buffers: Tensor) -> Tensor:
        if model is self.replica.parameters and buffers is self.replica.buffers:
            return narrow(self.replica.vector, self.dtype)
        return narrow(torch.cat([model, buffers]) if len(buffers) else model, self.dtype)

    def decode(self, request: Request, message: Tensor) -> Received:
        own, vector = self.replica.parameters, message.to(self.replica.vector)
        if len(vector) == len(own):  # slicing shows in a simulation, which has many edges
            return Received(Dense(own, vector), self.replica.buffers)
        return Received(Dense(own, vector[: len(own)]), vector[len(own) :])
