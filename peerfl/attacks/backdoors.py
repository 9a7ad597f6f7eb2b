"""Attacks that teach the model to answer a target class whenever an input bears a trigger."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from peerfl.attacks.base import OwnData, View
from peerfl.attacks.poisoning import Poisoning
from peerfl.config import Config
from peerfl.config.datasets import DATASETS
from peerfl.config.triggers import built_in_conflicts
from peerfl.data.triggers import Blend, Patch, Tokens, make_trigger
from peerfl.defense.backdoor import search
from peerfl.defense.backdoor.guard import TEST_ROWS, AntiBackdoor
from peerfl.errors import InputError
from peerfl.learning.calling import map_tensors
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Classes
from peerfl.learning.triggered import TriggeredModel, classifies
from peerfl.support import plugins

AVOIDED = 0.05  # the share of coordinates that Neurotoxin keeps off
PENALTY = 0.01  # weight of the squared logit shift in the adaptive attacker's loss
# The anomaly score that it settles for. A victim refuses at 1, but finds less, since it
# searches all its neighbours' models at once. Lower margins and higher penalties did less harm.
MARGIN = 2.0
BISECTIONS = 4


class Backdoor(Poisoning):
    """Adds a triggered copy of every sample, with the target label (Bagdasaryan et al., 2020).

    Override `trigger` for one of your own. Every node then measures how often it succeeds.
    """

    default_scale = 0.0  # nodes ÷ attackers, with which the update replaces the model
    target: int | None = None  # the class, unless --backdoor-target names one

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.scale = self.scale or config.nodes / len(self.attackers)
        spec = DATASETS.get(config.dataset)
        choices = config.backdoor_target, self.target, spec.backdoor_target if spec else 0
        self.target = next(each for each in choices if each is not None)
        self._parts: tuple[int, ...] | None = None

    @cached_property
    def _built_in(self) -> Patch | Blend | Tokens:
        config = self.config
        if config.dataset not in DATASETS:
            raise InputError(f"{type(self).__name__} needs a trigger(inputs) for your own data")
        for message, holds in built_in_conflicts(config).items():
            if holds:
                raise InputError(message)
        spec = DATASETS[config.dataset]
        return make_trigger(spec, config.trigger, config.trigger_place, config.seed)

    def trigger(self, inputs: Any) -> Any:
        """A batch of inputs with the trigger on each. `inputs` is a copy, which may be changed."""
        return self._built_in(inputs)

    def triggered(self, inputs: Any) -> Any:
        with plugins.blame_users_frames(f"{type(self).__name__}.trigger"):
            marked = self.trigger(map_tensors(Tensor.clone, inputs))
        if _shapes(marked) != _shapes(inputs):
            raise InputError(
                f"{type(self).__name__}.trigger must return a batch like the one it is given, "
                f"{_shapes(inputs)}, not {_shapes(marked)!s:.200}"
            )
        return marked

    def check(self, learner: Learner) -> None:
        """Refuses a task, a target or a trigger with which success cannot be measured."""
        output_type, name = learner.task.output_type, f"--attack {self.config.attack}"
        if not classifies(output_type):
            raise InputError(f"{name} needs a classifier that gives each example one class")
        count = output_type.count if isinstance(output_type, Classes) else 2
        if self.target not in range(count):
            raise InputError(f"{name} aims at class {self.target!r}, not one of 0 to {count - 1}")
        if type(self).trigger is not Backdoor.trigger:
            if self.config.trigger != "patch":
                raise InputError(f"{name} has its own trigger, so --trigger does not apply")
            if self.config.trigger_place:
                raise InputError(f"{name} has its own trigger, so --trigger-place does not apply")
        self.triggered(next(learner.batches(0))[0])

    def prepare(self, learner: Learner) -> None:
        """Called once on an attacker, before it trains.

        Under `--trigger split` each attacker trains on its own parts of the trigger (Xie et al.,
        2020). With fewer attackers than parts, each takes several.
        """
        if self.config.trigger == "split":
            parts = self._built_in.parts
            teams = min(len(parts), len(self.attackers))
            self._parts = parts[sorted(self.attackers).index(learner.rank) % teams :: teams]

    def poison(self, inputs: Any, targets: Tensor, data: OwnData) -> tuple[Any, Tensor]:
        marked = self._built_in(inputs, self._parts) if self._parts else self.triggered(inputs)
        both = map_tensors(lambda *halves: torch.cat(halves), inputs, marked)
        return both, torch.cat([targets, torch.full_like(targets, self.target or 0)])


def _shapes(inputs: Any) -> Any:
    return map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), inputs)


class Neurotoxin(Backdoor):
    """Keeps its gradients off the coordinates that honest updates move most (Zhang et al., 2022).

    Honest training then wears the backdoor away more slowly.
    """

    default_scale = 1.0
    remembers = True

    def prepare(self, learner: Learner) -> None:
        super().prepare(learner)
        first = 0
        for parameter in learner.replica.trainable.values():
            parameter.register_post_accumulate_grad_hook(partial(self._mask, first))
            first += parameter.numel()

    def _mask(self, first: int, parameter: Tensor) -> None:
        if "avoided" in self.memory and parameter.grad is not None:
            avoided = self.memory["avoided"][first : first + parameter.numel()]
            parameter.grad.masked_fill_(avoided.view(parameter.shape), 0)

    def craft(self, view: View) -> Tensor:
        if view.own.rank not in view.honest.models:  # else it knows only its own model
            moves = view.honest.step.abs()
            most = moves.topk(round(AVOIDED * len(moves))).indices
            self.memory["avoided"] = torch.zeros_like(moves, dtype=torch.bool).index_fill_(
                0, most, 1
            )
        return super().craft(view)


class AdaptiveBackdoor(Backdoor):
    """Runs the search of `--anti-backdoor` on its own model, and hides from what it finds.

    It trains with a penalty on its logit shift under those patterns. It then shows an honest
    neighbour's model plus as much of its own offset, up to `scale`, as passes the defence's test
    on its own data.
    """

    default_scale = 1.0
    remembers = True

    def prepare(self, learner: Learner) -> None:
        super().prepare(learner)
        self._guard = AntiBackdoor(TriggeredModel.of(learner))

    def poison(self, inputs: Any, targets: Tensor, data: OwnData) -> tuple[Any, Tensor]:
        if "honest responses" in self.memory:
            self._guard.memory = self.memory
            rows = torch.randperm(self._guard.model.size)[: TEST_ROWS // 2]
            scores = self._guard.model.present_scores(
                rows, search.with_blank(self._guard.patterns())
            )
            ours = search.of_classes(search.responses(scores), self.memory["classes"])
            shift = ours - self.memory["honest responses"]
            # The gradient stays, and the training step adds that of the loss to it.
            (PENALTY * shift.relu().square().sum()).backward()
        return super().poison(inputs, targets, data)

    def craft(self, view: View) -> Tensor:
        guard, own, honest = self._guard, view.own, view.honest
        guard.memory = self.memory
        knows_others = own.rank not in honest.models
        reference = honest.mean if knows_others else own.start
        covers = list(honest.models.values()) if knows_others else [own.start]
        cover, offset = covers[own.rank % len(covers)], own.w - reference
        rows = guard.invert_triggers(own, own.w, reference)
        scores = guard.model.scores([reference], rows, search.with_blank(guard.patterns()))[0]
        responses = search.of_classes(search.responses(scores), self.memory["classes"])
        self.memory["honest responses"] = responses

        passes, fails, length = 0.0, self.scale, self.scale
        for _ in range(1 + BISECTIONS):
            shown = cover.add(offset, alpha=length)
            models = [shown, *covers]
            anomaly = guard.anomaly_scores(reference, cover, models, [1.0] * len(models), rows)
            if anomaly[0].max() > MARGIN:
                fails = length
            elif (passes := length) == self.scale:
                break
            length = (passes + fails) / 2
        return cover.add(offset, alpha=passes)
