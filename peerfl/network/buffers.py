"""Host buffers. Those that receive are few, so memory does not grow with the neighbours.

A GPU copies straight from and to pinned memory, and any other by way of the driver's own buffer.
"""

import torch
from torch import Tensor

POOL_BYTES = 32 << 20
LARGE_BYTES = 64 << 20


def pool_size(message_bytes: int) -> int:
    """Two at least, so that one fills while the other is verified; one for a large message."""
    return 1 if message_bytes > LARGE_BYTES else max(2, POOL_BYTES // max(message_bytes, 1))


class Buffers:
    """Small buffers are kept for the next round, which saves their page faults."""

    def __init__(self) -> None:
        self._pools: dict[str, list[Tensor]] = {}

    def lend(self, purpose: str, nbytes: int, wanted: int, pinned: bool = False) -> list[Tensor]:
        """Up to `wanted` byte tensors of at least this size, until the purpose's next call."""
        count = min(wanted, pool_size(nbytes))
        pool = [each for each in self._pools.pop(purpose, []) if len(each) >= nbytes]
        del pool[pool_size(nbytes) :]
        pool += [_bytes(nbytes, pinned) for _ in range(count - len(pool))]
        if nbytes <= LARGE_BYTES:
            self._pools[purpose] = pool
        return pool[:count]


def on_host(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor.cpu()
    return _bytes(tensor.nbytes, pinned=True).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _bytes(count: int, pinned: bool) -> Tensor:
    pinned &= count <= LARGE_BYTES  # torch rounds it up to a power of two, and never frees it
    # The device is named, for a user's script may have changed the default.
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)
