"""A module's shared state as one float32 vector: parameters first, then buffers.

Tied weights appear once. Frozen parameters and integer buffers stay local, and so do buffers that
hold infinities from the start, such as attention masks. The order within a tensor is its logical
one, whatever its memory layout.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from peerfl.errors import InputError


class FlatModel:
    def __init__(self, module: nn.Module, own_storage: bool = False) -> None:
        """With `own_storage`, the module's tensors become views of the vector where they can."""
        self.module = module
        self.trainable = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self.trainable:
            raise InputError("the model has no trainable parameters")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("the model has lazy layers; pass one batch through it as you build it")
        persistent = module.state_dict().keys()
        self._buffer_names = [
            name
            for name, buffer in module.named_buffers()
            if name in persistent and buffer.is_floating_point() and buffer.isfinite().all()
        ]
        tensors = self._tensors()
        device = next(iter(self.trainable.values())).device
        sizes = [tensor.numel() for tensor in tensors.values()]
        self.vector = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        self._sizes = sizes[: len(self.trainable)]
        self.parameters = self.vector[: sum(self._sizes)]
        self.buffers = self.vector[len(self.parameters) :]
        self.buffer_sizes = dict(zip(self._buffer_names, sizes[len(self._sizes) :], strict=True))
        parts = zip(self.vector.split(sizes), tensors.values(), strict=True)
        self._views = [part.view(tensor.shape) for part, tensor in parts]
        self.read()
        if own_storage:
            for tensor, view in zip(tensors.values(), self._views, strict=True):
                if _can_view(tensor):
                    tensor.data = view
            for part in module.modules():
                if isinstance(part, nn.RNNBase):
                    part.flatten_parameters()  # cuDNN wants a storage of its own

    def _tensors(self) -> dict[str, Tensor]:
        # Buffers are looked up anew, because a module may replace them as it trains.
        return self.trainable | {name: self.module.get_buffer(name) for name in self._buffer_names}

    def _separate(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tensor, view in zip(self._tensors().values(), self._views, strict=True):
            if tensor.data_ptr() != view.data_ptr():
                yield tensor.detach(), view

    def read(self) -> None:
        """Brings the vector up to date with the module."""
        for tensor, view in self._separate():
            view.copy_(tensor)

    def write(self) -> None:
        """Brings the module up to date with the vector, in place."""
        for tensor, view in self._separate():
            tensor.copy_(view)

    @contextmanager
    def trying(self, parameters: Tensor) -> Iterator[None]:
        """Runs the module in eval mode on other parameters, while the vector is being served."""
        tensors = list(self.trainable.values())
        kept = [tensor.data for tensor in tensors]
        training = [part for part in self.module.modules() if part.training]
        for tensor, part in zip(tensors, parameters.split(self._sizes), strict=True):
            view = part.view(tensor.shape)
            tensor.data = view if _can_view(tensor) else torch.empty_like(tensor).copy_(view)
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for tensor, data in zip(tensors, kept, strict=True):
                tensor.data = data
            for module in training:
                module.training = True

    def state(self, frozen: bool = True) -> dict[str, Tensor]:
        """A copy of the state dict that safetensors can store: no tensor shares memory."""
        return {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor)
            and (frozen or tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        }

    def shapes(self) -> str:
        return repr([(name, tuple(tensor.shape)) for name, tensor in self._tensors().items()])

    def weights_digest(self, trainable: bool) -> str:
        return _digest(p for p in self.module.parameters() if p.requires_grad == trainable)


def _can_view(tensor: Tensor) -> bool:
    """Whether a plain view has the tensor's type and layout. With one channel, strides tell."""
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        return False
    return tensor.dim() < 4 or tensor.stride(1) >= tensor.stride(2)


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
