"""`--precision` and `--gradient-checkpointing`, which train in less memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from peerfl.config import Config
from peerfl.errors import InputError


def in_precision(config: Config, call: Callable[..., Any]) -> Callable[..., Any]:
    """The call under autocast. Its outputs are float32, as losses and figures need."""
    if config.precision == "fp32":
        return call

    def autocast(*arguments: Any) -> Any:
        with torch.autocast(config.device, torch.bfloat16):
            outputs = call(*arguments)
        return tree_map_only(
            Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, outputs
        )

    return autocast


def economised(config: Config, module: nn.Module) -> nn.Module:
    if config.precision == "bf16":
        _halve_frozen(module)
    if config.gradient_checkpointing:
        _checkpoint_gradients(module)
    return module


def _halve_frozen(module: nn.Module) -> None:
    """Keeps frozen matrices in bfloat16, and all else in float32, which normalisation needs."""
    for parameter in module.parameters():
        if parameter.dtype in (torch.float32, torch.bfloat16):
            is_halved = parameter.dim() > 1 and not parameter.requires_grad
            parameter.data = parameter.data.to(torch.bfloat16 if is_halved else torch.float32)


def _checkpoint_gradients(module: nn.Module) -> None:
    part: Any
    for part in module.modules():
        if getattr(type(part), "supports_gradient_checkpointing", False):
            renamed = getattr(part, "activation_checkpointing_enable", None)  # late in version 5
            # The reentrant kind gives no gradient to adapters behind frozen embeddings.
            (renamed or part.gradient_checkpointing_enable)({"use_reentrant": False})
            return
    raise InputError(
        "--gradient-checkpointing needs a Hugging Face model that supports it; leave it out"
    )
