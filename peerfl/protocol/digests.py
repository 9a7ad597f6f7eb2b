"""SHA-256 of tensors, in slices, so that a model on a device is never copied whole."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from peerfl.learning.replica import Replica

SLICE = 1 << 20  # numbers


def feed(digest: Any, tensor: Tensor) -> Any:
    """Adds the tensor's bytes to a hashlib object, and returns that."""
    for part in tensor.detach().flatten().split(SLICE) if tensor.numel() else ():
        digest.update(part.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest


def digest_of(replica: Replica) -> bytes:
    """The SHA-256 of all that the model's file holds, but for the `--personal` tensors."""
    digest = hashlib.sha256()
    for name, tensor in sorted(replica.module.state_dict().items()):
        if isinstance(tensor, Tensor) and name not in replica.personal:
            digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
            feed(digest, tensor)
    return digest.digest()
