"""A module's shared state as one float32 vector: parameters first, then buffers.

Tied weights appear once, and a complex number is two reals. The order within a tensor is its
logical one, whatever its memory layout. These stay local: what `--personal` names, frozen
parameters, integer buffers, buffers that hold infinities from the start (attention masks), and the
ranges that quantisation observes, which change their shape.

For a float16 or bfloat16 tensor the vector holds float32 master weights, and the module their
rounding. So mixes that are too small for the module's type still add up.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase, ObserverBase

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.learning.economy import economised

HALVES = (torch.float16, torch.bfloat16)


class Replica:
    def __init__(
        self, module: nn.Module, own_storage: bool = False, personal: Sequence[str] = ()
    ) -> None:
        """With `own_storage`, the module's tensors become views of the vector where they can."""
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("the model has lazy layers; pass one batch through it as you build it")
        self.module, self.personal = module, _matching(module, personal)
        self.trainable = self.shared_parameters(trainable=True)
        if not self.trainable:
            left = " besides the --personal ones" if self.personal else ""
            raise InputError(f"the model has no trainable parameters{left}")
        for name, parameter in self.trainable.items():
            if parameter.element_size() == 1:
                raise InputError(f"{name} is float8, which cannot be trained; freeze it")
        self._buffer_names = [name for name in _mixable(module) if name not in self.personal]
        self.trained_buffers: set[str] = set()  # those that our own training has ever changed
        tensors = self._tensors()
        device = next(iter(self.trainable.values())).device
        sizes = [tensor.numel() for tensor in tensors.values()]
        self.vector = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self._sizes = sizes[: len(self.trainable)]
        self.parameters = self.vector[: sum(self._sizes)]
        self.buffers = self.vector[len(self.parameters) :]
        self.buffer_sizes = dict(zip(self._buffer_names, sizes[len(self._sizes) :], strict=True))
        parts = zip(self.vector.split(sizes), tensors.values(), strict=True)
        self._views = [part.view(tensor.shape) for part, tensor in parts]
        self.read()
        if own_storage:
            for tensor, view in zip(self._originals().values(), self._views, strict=True):
                if _can_view(tensor):
                    tensor.data = view
            for part in module.modules():
                if isinstance(part, nn.RNNBase):
                    part.flatten_parameters()  # cuDNN wants a storage of its own

    def shared_parameters(self, trainable: bool) -> dict[str, nn.Parameter]:
        """The module's trainable or frozen parameters as they are now, less the personal ones."""
        return {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad == trainable and name not in self.personal
        }

    def _originals(self) -> dict[str, Tensor]:
        # Buffers are looked up anew, because a module may replace them as it trains.
        buffers = dict(self.module.named_buffers()) if self._buffer_names else {}
        return {**self.trainable, **{name: buffers[name] for name in self._buffer_names}}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: as_real(tensor.detach()) for name, tensor in self._originals().items()}

    def _separate(self) -> Iterator[tuple[Tensor, Tensor]]:
        for (name, tensor), view in zip(self._tensors().items(), self._views, strict=True):
            if tensor.shape != view.shape:
                raise InputError(
                    f"{name} changed its shape, so it cannot be exchanged; "
                    f"keep it local with --personal {name}"
                )
            if tensor.data_ptr() != view.data_ptr():
                yield tensor, view

    def read(self) -> None:
        """Brings the vector up to date with the module."""
        for tensor, view in self._separate():
            view.copy_(_moved(view, tensor.to(view.device)) if tensor.dtype in HALVES else tensor)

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
            if _can_view(tensor):
                tensor.data = part.view(tensor.shape)
            else:
                tensor.data = torch.empty_like(tensor)
                as_real(tensor.data).copy_(part.view(as_real(tensor).shape))
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for tensor, data in zip(tensors, kept, strict=True):
                tensor.data = data
            for module in training:
                module.training = True

    def score(self, loss_of: Callable[[nn.Module], float | Tensor]) -> float | Tensor:
        """A script's own measure of the module as it stands."""
        return loss_of(self.module)

    def _entries(self) -> dict[str, Tensor]:
        entries = self.module.state_dict(keep_vars=True).items()
        return {name: tensor for name, tensor in entries if isinstance(tensor, Tensor)}

    def state(self) -> dict[str, Tensor]:
        """The whole state dict, for safetensors. Only tied weights are copied: write it at once."""
        state: dict[str, Tensor] = {}
        addresses = set()
        for name, tensor in self._entries().items():
            is_repeat = tensor.data_ptr() in addresses
            addresses.add(tensor.data_ptr())
            state[name] = tensor.detach().to("cpu", copy=is_repeat).contiguous()
        return state

    def masters(self) -> dict[str, Tensor]:
        """The master weights of the half-precision tensors, by their names in the state dict."""
        pairs = zip(self._originals().values(), self._views, strict=True)
        views = {id(tensor): view for tensor, view in pairs if tensor.dtype in HALVES}
        entries = self._entries().items()
        return {name: views.pop(id(tensor)) for name, tensor in entries if id(tensor) in views}

    def changeable(self) -> dict[str, Tensor]:
        """Each tensor that training can change, once. The seed or the hub gives the rest again."""
        frozen, masters = self.shared_parameters(trainable=False).values(), self.masters()
        seen, state = {id(parameter) for parameter in frozen}, {}
        for name, tensor in self._entries().items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                state[name] = masters.get(name, tensor).detach().cpu().contiguous()
        return state

    def load(self, state: dict[str, Tensor]) -> bool:
        """Loads what `changeable` gave, unless it is another model's."""
        fits = self.changeable().keys() <= state.keys() <= self._entries().keys() and all(
            name not in state or state[name].shape == tensor.shape
            for name, tensor in self._originals().items()
        )
        if fits:
            self.module.load_state_dict(state, strict=False)
            for name, master in self.masters().items():
                master.copy_(state[name])
            self.read()
        return fits

    def shapes(self) -> str:
        return repr([(name, tuple(tensor.shape)) for name, tensor in self._tensors().items()])


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _moved(master: Tensor, tensor: Tensor) -> Tensor:
    """The master weights after training has changed their rounding to `tensor`.

    A remainder that would no longer round to the tensor is dropped, so a zero stays a zero.
    """
    moved = (master - master.to(tensor.dtype)).add_(tensor)
    return moved.where(moved.to(tensor.dtype) == tensor, tensor)


def _matching(module: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The names of the tensors that match, under any of their names if they are tied."""
    named = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    chosen = set()
    for pattern in patterns:
        matches = {id(tensor) for name, tensor in named if fnmatchcase(name, pattern)}
        if not matches:
            examples = ", ".join(name for name, _ in named[:: max(1, len(named) // 4)])
            raise InputError(f"--personal {pattern!r} matches no name, such as {examples}")
        chosen |= matches
    return {name for name, tensor in named if id(tensor) in chosen}


def _mixable(module: nn.Module) -> list[str]:
    persistent = module.state_dict().keys()
    observers = [p for p in module.modules() if isinstance(p, FakeQuantizeBase | ObserverBase)]
    observed = {id(buffer) for observer in observers for buffer in observer.buffers()}
    return [
        name
        for name, buffer in module.named_buffers()
        if name in persistent
        and id(buffer) not in observed
        and as_real(buffer).is_floating_point()
        and buffer.element_size() > 1  # float8 only stores frozen weights
        and buffer.isfinite().all()
    ]


def _can_view(tensor: Tensor) -> bool:
    """Whether a plain view has the tensor's type and layout. With one channel, strides tell."""
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        return False
    return tensor.dim() < 4 or tensor.stride(1) >= tensor.stride(2)


def make_replica(config: Config, module: nn.Module, device: torch.device | str) -> Replica:
    return Replica(
        economised(config, module).to(device), own_storage=True, personal=config.personal
    )
