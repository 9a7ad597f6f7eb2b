"""The optimizer, its learning rate over the run, and its state in a checkpoint."""

import json
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.support import plugins


def make_optimizer(config: Config, parameters: list[nn.Parameter]) -> Any:
    if plugins.is_reference(config.optimizer):
        return plugins.load(config.optimizer)(parameters, lr=config.lr)
    options = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.optimizer == "sgd":
        kind: Any = torch.optim.SGD if config.keep_optimizer else PlainSgd
        return kind(parameters, momentum=config.momentum, **options)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config.optimizer]
    # The fused kernel is several times faster on a CPU. It ignores strides, and a checkpoint's
    # state comes back contiguous.
    fusable = all(each.dtype == torch.float32 and each.is_contiguous() for each in parameters)
    return kind(parameters, fused=fusable or None, **options)


class PlainSgd:
    """torch.optim.SGD's arithmetic. That class imports the compiler, which takes seconds."""

    def __init__(self, parameters: list[nn.Parameter], **options: float) -> None:
        self._parameters, self.param_groups = parameters, [options]
        self._velocities = [
            torch.zeros_like(p) if options["momentum"] else None for p in parameters
        ]
        # The fused CPU kernel leaves most of a float16 or bfloat16 tensor wrong.
        self._fused = all(parameter.dtype == torch.float32 for parameter in parameters)

    @torch.no_grad()
    def step(self) -> None:
        used = [(p, p.grad, v) for p, v in zip(self._parameters, self._velocities, strict=True)]
        live = [(p, grad, v) for p, grad, v in used if grad is not None]
        (options,) = self.param_groups
        sgd(
            [p for p, _, _ in live],
            [grad.to_dense() if grad.is_sparse else grad for _, grad, _ in live],
            [v for _, _, v in live],
            fused=self._fused,
            foreach=False,
            weight_decay=options["weight_decay"],
            momentum=options["momentum"],
            lr=options["lr"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


def follow_schedule(optimizer: Any, config: Config, rounds_done: float) -> None:
    """Sets the learning rate. Past the horizon it stays where the last round before it began."""
    if config.schedule == "constant":
        return
    horizon = config.decay_rounds
    progress = (rounds_done if rounds_done < horizon else horizon - 1) / horizon
    factor = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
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
