"""What an exchange asks of its driver."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Step:
    """One exchange of vectors of agreed sizes. The driver counts the bytes as they pass."""

    name: str
    outgoing: dict[int, Tensor]
    incoming: list[int]  # in the order to deliver them
    size: int  # of the longest that comes in
    dtype: torch.dtype
    deliver: Callable[[int, Tensor], None]  # the tensor is lent for the call
    sizes: dict[int, int] = field(default_factory=dict)  # by sender, where they differ
    pinned: bool = False  # whether what comes in is bound for a GPU
    sent: dict[int, int] = field(default_factory=dict)  # bytes, by neighbour
    received: dict[int, int] = field(default_factory=dict)

    def size_from(self, rank: int) -> int:
        return self.sizes.get(rank, self.size)
