"""What each process of a site does with its replica or shard of the model, when the first asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from peerfl.config import Config
from peerfl.data.samples import Batch
from peerfl.learning import optimizers
from peerfl.learning.adjustment import LogitAdjustment
from peerfl.learning.calling import map_tensors
from peerfl.learning.descent import Descent
from peerfl.learning.seeding import seeded
from peerfl.learning.task import Task, blaming, make_task
from peerfl.parallel import tensors
from peerfl.parallel.wrapping import Root


class Part:
    task: Task
    optimizer: Any

    def __init__(self, wrapped: nn.Module, score: Callable[[nn.Module], Any] | None = None) -> None:
        """`wrapped` is a script's model, or ours within a `Root`."""
        self._wrapped, self._score, inner = wrapped, score, tensors.unwrapped(wrapped)
        self.model = inner.model if isinstance(inner, Root) else inner
        self._enter = inner if isinstance(inner, Root) else lambda work: work()
        self.host: dict[int, Tensor] = {}  # in the first process: whole values, by their places
        self.on_loaded: Callable[[], object] = lambda: None

    def groups(self) -> set[Any]:
        """The process groups on which the model may wait."""
        meshes = {getattr(each, "device_mesh", None) for each in self.state()}
        found = {group for mesh in meshes if mesh is not None for group in mesh.get_all_groups()}
        return found | {*getattr(self._enter, "groups", ()), *tensors.ddp_groups(self._wrapped)}

    def state(self) -> list[Tensor]:
        tensors.reshard(self._wrapped)
        return tensors.state_of(self.model)

    def read(self, places: list[int]) -> None:
        state = self.state()
        for place in places:
            value = tensors.whole(state[place])
            if self.host:
                self.host[place].detach().copy_(value)

    def write(self, places: list[int]) -> None:
        state = self.state()
        for place in places:
            tensors.overwrite(state[place], self.host.get(place))
        tensors.trim_heap()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self._wrapped.modules()}
        self._wrapped.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, mode in modes.items():
                part.training = mode

    def score(self) -> Tensor:
        assert self._score
        with self._evaluating():
            return torch.as_tensor(self._score(self._wrapped), dtype=torch.float64).flatten()

    def _here(self, batch: Batch) -> Batch:
        mesh = getattr(first := next(self.model.parameters()), "device_mesh", None)
        device = mesh.device_type if mesh is not None else first.device
        inputs, targets = (map_tensors(lambda each: each.to(device), each) for each in batch)
        return inputs, targets

    def make_task(self, settings: dict[str, Any], batch: Batch, samples: int) -> None:
        self._config = config = Config.model_validate(settings)
        with self._evaluating(), seeded(config, "task"):
            self._enter(
                lambda: setattr(self, "task", make_task(config, self.model, *self._here(batch)))
            )
        adjusts = config.logit_adjustment
        self._adjustment = (
            LogitAdjustment(config, self.task.output_type, samples) if adjusts else None
        )
        self.on_loaded()

    def run(self, batch: Batch, reads: str) -> Any:
        """The outputs and the loss, or what `reads` makes of the batch."""
        inputs, targets = self._here(batch)
        with self._evaluating():
            if reads == "outputs":
                return self._enter(lambda: self.task.outputs(inputs)), None
            return self._enter(lambda: self.task.run(inputs, targets))

    def classes(self, batch: Batch, tokens: Tensor) -> Any:
        inputs, targets = self._here(batch)
        with self._evaluating():
            return self._enter(lambda: self.task.as_classes(inputs, targets, tokens.to(targets)))

    def new_optimizer(self) -> None:
        tensors.reshard(self._wrapped)
        self._parameters = [each for each in self.model.parameters() if each.requires_grad]
        with blaming(self._config):
            self.optimizer = optimizers.make_optimizer(self._config, self._parameters)

    def step(self, passes: list[Any], rates: list[float], keys: list[int]) -> None:
        """A pass is a batch, its examples, and any class counts. A filler has no examples."""
        for group, rate in zip(getattr(self.optimizer, "param_groups", ()), rates, strict=True):
            group["lr"] = rate
        descent = Descent(self._config, self.task, self._parameters, self._adjustment)
        wrapped, terms = self._wrapped.train(), 0
        with seeded(self._config, "train", *keys, dist.get_rank()), torch.enable_grad():
            for left, (batch, examples, counts) in zip(
                reversed(range(len(passes))), passes, strict=True
            ):
                if self._adjustment:
                    self._adjustment.counts = counts
                is_deferred = left and isinstance(wrapped, DistributedDataParallel)
                with wrapped.no_sync() if is_deferred else nullcontext():  # type: ignore[operator]
                    loss, weight = wrapped(partial(descent.loss, *self._here(batch), examples))
                    descent.backward(loss, weight)
                terms += weight
            dist.all_reduce(total := torch.tensor(terms, device=loss.device))
            descent.step(self.optimizer, int(total) / dist.get_world_size())  # both take the mean

    def optimizer_state(self) -> Any:
        is_first = not dist.get_rank()

        def gathered(tensor: Tensor) -> Tensor | None:
            value = tensors.whole(tensor)
            return value.cpu() if is_first else None

        state = tree_map_only(Tensor, gathered, self.optimizer.state_dict())
        return state if is_first else None

    def load_optimizer(self, state: dict[str, Any]) -> None:
        """All but the state of the parameters, which follows."""
        self.optimizer.load_state_dict(state)
        self._loaded = self.optimizer.state_dict()

    def load_state_of(self, number: int, entries: dict[str, Any], is_last: bool) -> None:
        parameter = [p for group in self.optimizer.param_groups for p in group["params"]][number]

        def ours(value: Tensor) -> Tensor:
            is_alike = value.shape == parameter.shape
            return tensors.sharded_like(parameter, value).clone() if is_alike else value

        self._loaded["state"][number] = tree_map_only(Tensor, ours, entries)
        if is_last:
            self.optimizer.load_state_dict(self._loaded)
            del self._loaded
