"""A model as it was before a round's training: to see what changed, or to undo it."""

import math

import torch
from torch import Tensor

from peerfl.errors import InputError
from peerfl.learning.replica import Replica, as_real


class Snapshot:
    def __init__(self, replica: Replica) -> None:
        self.replica, self.vector = replica, torch.empty_like(replica.vector)
        self.parameters = self.vector[: len(replica.parameters)]
        self.take()

    def take(self) -> None:
        self.replica.read()
        self.vector.copy_(self.replica.vector)
        self._personal = {name: tensor.clone() for name, tensor in self._live_personal().items()}
        self._frozen = self._frozen_sums()

    def _live_personal(self) -> dict[str, Tensor]:
        module, names = self.replica.module, self.replica.personal
        named = [*module.named_parameters(), *module.named_buffers()] if names else []
        return {name: tensor.detach() for name, tensor in named if name in names}

    def _frozen_sums(self) -> dict[str, float]:
        frozen = self.replica.shared_parameters(trainable=False)
        names = frozen.keys() - self.replica.trainable.keys()
        return self._read({name: _sum(frozen[name]) for name in names})

    def _read(self, scalars: dict[str, Tensor]) -> dict[str, float]:
        """All at once, since each read waits for a GPU."""
        values = [each.to(self.vector.device, torch.float64) for each in scalars.values()]
        return dict(zip(scalars, torch.stack(values).tolist(), strict=True)) if values else {}

    def is_finite(self) -> bool:
        """Whether training has kept the model finite."""
        vector = self.replica.vector
        return math.isfinite(torch.dot(vector, vector)) and all(
            tensor.isfinite().all() or not self._personal[name].isfinite().all()
            for name, tensor in self._live_personal().items()
        )

    def restore(self) -> None:
        self.replica.vector.copy_(self.vector)
        self.replica.write()
        for name, tensor in self._live_personal().items():
            tensor.resize_as_(self._personal[name]).copy_(self._personal[name])

    def note_changes(self) -> list[str]:
        """Marks the buffers that training changed, and returns the frozen parameters that did.

        A parameter that trains without being exchanged is refused.
        """
        replica, sums = self.replica, self._frozen_sums()
        changed = [name for name in sorted(sums) if sums[name] != self._frozen.get(name)]
        frozen = replica.shared_parameters(trainable=False)
        trained = replica.shared_parameters(trainable=True)
        trained |= {name: frozen[name] for name in changed if frozen[name].grad is not None}
        for name, parameter in trained.items():
            if parameter is not replica.trainable.get(name):
                raise InputError(
                    f"{name} trains, but it was frozen or absent when this node joined, so it is "
                    "never exchanged. Let it require gradients before joining (you may freeze it "
                    "again afterwards), or keep it local with --personal"
                )
        if replica.buffer_sizes.keys() - replica.trained_buffers:
            self._note_trained_buffers()
        return changed

    def _note_trained_buffers(self) -> None:
        replica, sizes = self.replica, list(self.replica.buffer_sizes.values())
        before, after = (
            self.vector[len(replica.parameters) :].split(sizes),
            replica.buffers.split(sizes),
        )
        # A normalisation layer in training mode counts even if it has yet to see a batch.
        tracking = {
            path
            for path, part in replica.module.named_modules()
            if part.training and getattr(part, "track_running_stats", False)
        }
        buffers = zip(replica.buffer_sizes, before, after, strict=True)
        changed = self._read({name: (old != new).any() for name, old, new in buffers})
        for name in changed:
            owner, _, leaf = name.rpartition(".")
            if (owner in tracking and leaf.startswith("running_")) or changed[name]:
                replica.trained_buffers.add(name)


def _sum(tensor: Tensor) -> Tensor:
    """torch cannot add float8 numbers, so their bytes stand in for them."""
    values = tensor.view(torch.uint8) if tensor.element_size() == 1 else as_real(tensor)
    return values.sum().nan_to_num()
