"""Loads a stored model's weights."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from peerfl.errors import InputError

WEIGHTS = "model.safetensors"


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def load_weights(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Frozen weights may be missing, since the model brings them along."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    misfits = [name for name, tensor in weights.items() if shapes.get(name) != tensor.shape]
    misfits += [n for n, p in model.named_parameters() if p.requires_grad and n not in weights]
    if misfits:
        raise InputError(f"{path} does not fit the model and its schema, as in {misfits[0]}")
    model.load_state_dict(weights, strict=False)
