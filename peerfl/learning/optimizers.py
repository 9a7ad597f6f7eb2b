"""The optimizer, its learning rate over the run, and its state in a checkpoint."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.support import plugins

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def make_optimizer(config: Config, parameters: list[nn.Parameter]) -> Any:
    if plugins.is_reference(config.optimizer):
        return plugins.load(config.optimizer)(parameters, lr=config.lr)
    options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    # The fused kernels are several times faster on a CPU, but SGD's leaves most of a float16 or
    # bfloat16 tensor wrong. They ignore strides, and a checkpoint's state comes back contiguous.
    fusable = all(each.dtype == torch.float32 for each in parameters)
    if config.optimizer == "sgd":
        is_sharded = any(hasattr(each, "device_mesh") for each in parameters)
        fused = fusable and not (config.keep_optimizer or is_sharded)
        return EagerSgd(parameters, momentum=config.momentum, fused=fused, **options)
    options["decoupled_weight_decay"] = config.optimizer == "adamw"
    fused = fusable and all(each.is_contiguous() for each in parameters)
    return EagerAdam(parameters, fused=fused or None, **options)


class EagerSgd(torch.optim.SGD):
    """torch's SGD without its decorators for `torch.compile`.

    They import the compiler, which costs each node's process about a second and 70 MB.
    """

    add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)
    _step = inspect.unwrap(torch.optim.SGD.step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # The fused kernel takes dense gradients only, and momentum for all parameters or for none.
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None and each.grad.is_sparse:
                    each.grad = each.grad.to_dense()
                if group["momentum"] and self.state[each].get("momentum_buffer") is None:
                    self.state[each]["momentum_buffer"] = torch.zeros_like(each)
        return self._step(closure and torch.enable_grad()(closure))


class EagerAdam(torch.optim.Adam):
    """Likewise for Adam and AdamW."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


def follow_schedule(optimizer: Any, config: Config, rounds_done: float) -> None:
    """Sets the learning rate. Past the horizon it stays where the last round before it began."""
    if config.schedule == "constant" and not config.warmup:
        return
    horizon, warmup = config.decay_rounds, config.warmup
    progress = rounds_done / horizon if rounds_done < horizon else max(1 - 1 / horizon, warmup)
    decayed = (progress - warmup) / (1 - warmup)
    factor = progress / warmup if progress < warmup else DECAYS[config.schedule](decayed)
    for group in optimizer.param_groups:
        group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


class LearningRateSum:
    """How far a round's steps would move a model if every gradient were the same unit vector."""

    def __init__(self) -> None:
        self.total = self._velocity = 0.0

    def count(self, optimizer: Any) -> None:
        groups = getattr(optimizer, "param_groups", [{}])
        group = max(groups, key=lambda group: group.get("lr") or 0)
        self._velocity = 1 + self._velocity * (group.get("momentum") or 0)
        self.total += float(group.get("lr") or 0) * self._velocity


def optimizer_state(optimizer: Any) -> dict[str, Tensor]:
    """Its state dict as tensors alone: the rest is JSON, in which a tensor's name stands for it."""
    tensors: dict[str, Tensor] = {}

    def name_of(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise InputError(f"--keep-optimizer cannot store a {type(value).__name__} of its state")
        name = str(len(tensors))
        tensors[name] = value.detach().to_dense().cpu().contiguous()
        return {"$tensor": name}

    layout = json.dumps(optimizer.state_dict(), default=name_of).encode()
    return tensors | {"layout": torch.tensor(list(layout), dtype=torch.uint8, device="cpu")}


def load_optimizer_state(optimizer: Any, tensors: dict[str, Tensor]) -> None:
    def revive(entry: dict[str, Any]) -> Any:
        if "$tensor" in entry:
            return tensors[entry["$tensor"]]
        return {int(key) if key.isdecimal() else key: value for key, value in entry.items()}

    optimizer.load_state_dict(json.loads(bytes(tensors["layout"].tolist()), object_hook=revive))
