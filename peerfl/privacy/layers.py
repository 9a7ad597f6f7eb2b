"""Refuses the layers that cannot be made private, with what to use in their place."""

from collections.abc import Iterator
from contextlib import contextmanager

from opacus.validators import ModuleValidator
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from peerfl.errors import InputError

NO_STATISTICS = "use nn.GroupNorm or nn.LayerNorm, which keep no statistics of the rows"


def check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, _NormBase) and layer.track_running_stats:
            raise _refusal(f"{name} ({type(layer).__name__})", NO_STATISTICS)
        if getattr(layer, "max_norm", None):  # it rescales the rows that a batch looks up
            raise _refusal(f"{name} ({type(layer).__name__})", "leave out its max_norm")


@contextmanager
def constant_buffers(module: nn.Module) -> Iterator[None]:
    """A buffer that follows the rows would reach the neighbours with no noise."""
    before = {name: each.clone() for name, each in module.named_buffers()}
    yield
    for name, buffer in module.state_dict().items():
        if name in before and not buffer.nan_to_num().equal(before[name].nan_to_num()):
            raise _refusal(f"buffer {name}", "the rows change it, so make it constant")


def has_per_sample_gradients(module: nn.Module) -> bool:
    """Whether Opacus knows all its layers. It has its own LSTM, GRU and attention."""
    return not ModuleValidator.validate(module.train())


def _refusal(what: str, advice: str) -> InputError:
    return InputError(f"--epsilon cannot make the model's {what} private; {advice}")
