"""The built-in losses. Each is fitted once to the shapes of a first batch, or refuses them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from peerfl.errors import InputError
from peerfl.learning.outputs import IGNORED, Binary, OutputType, Regression, class_axes, classes_on

Loss = Callable[[Any, Any], Tensor]


def built_in(
    name: str, outputs: Any, targets: Any, choose_axis: Callable[[list[int]], int]
) -> tuple[Loss, OutputType]:
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise InputError(
            "a model with several outputs, or data with several targets, needs a --loss"
        )
    one_each = outputs.numel() == targets.numel()
    if name == "auto":
        name = "mse" if targets.is_floating_point() else "bce" if one_each else "cross-entropy"
    if name == "cross-entropy":
        if outputs.shape == targets.shape and outputs.numel() > len(outputs):
            return _soft_cross_entropy, OutputType()
        if (axes := class_axes(outputs, targets)) and (targets == targets.long()).all():
            classes = classes_on(choose_axis(axes) if axes[1:] else axes[0], outputs)
            return lambda o, t: functional.cross_entropy(*classes.arranged(o.float(), t)), classes
    elif one_each and not _transposed(outputs, targets):
        if name == "bce":
            return _bce, Binary(threshold=0.0)
        loss = functional.mse_loss if name == "mse" else functional.l1_loss
        # (N, 1) against (N,) would silently broadcast to (N, N).
        return lambda o, t: loss(o.float().reshape(t.shape), t.float()), Regression()
    kind = str(targets.dtype).removeprefix("torch.")
    raise InputError(
        f"the loss {name} cannot compare outputs of shape {tuple(outputs.shape)} with {kind} "
        f"targets of shape {tuple(targets.shape)}; choose another --loss"
    )


def _transposed(outputs: Tensor, targets: Tensor) -> bool:
    ours, theirs = outputs.squeeze().shape, targets.squeeze().shape
    return len(ours) == len(theirs) and ours != theirs


def _soft_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.float(), targets.float())


def _bce(outputs: Tensor, targets: Tensor) -> Tensor:
    outputs, targets = outputs.float().reshape(targets.shape), targets.float()
    kept = targets != IGNORED
    if len(wrong := targets[kept & ((targets < 0) | (targets > 1))]):
        raise InputError(
            f"one output for each target means yes or no, but a target is {float(wrong[0]):g}; "
            "give the model an output for each class, or choose --loss mse"
        )
    return functional.binary_cross_entropy_with_logits(outputs[kept], targets[kept])
