"""What a rule is: whom to pull, whether to keep what was pulled, and how to mix.

In each round the protocol calls `begin`, `screen`, then `verify` and `add` for one pulled model
after another in rank order, then `mix`. A rule sees parameters only, as flat float32 vectors.
Never change a neighbour's sketch or model. A model is lent for the call: copy it to keep it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from peerfl.config import Config, share_of
from peerfl.defense.sketch import CountSketch
from peerfl.defense.vectors import blend, norm

NEAREST = "nearest, as nobody passed"  # why a model was mixed in although it failed


class Verdict(NamedTuple):
    passed: bool
    reason: str = ""  # why not
    distance: float | None = None
    threshold: float | None = None


class Judge(Protocol):
    """Tries parameters on the node's own data. Lower is better."""

    def batch_loss(self, parameters: Tensor) -> float:
        """The loss on one batch, the same throughout a round."""

    def balanced_loss(self, parameters: Tensor) -> float:
        """The loss on a larger sample, in which every class counts alike."""


@dataclass
class Context:
    """What a node knows in one round."""

    config: Config
    rank: int
    round: int
    w: Tensor  # our half-updated parameters; only `mix` may change them
    start: Tensor  # our parameters before this round's training
    sketch: CountSketch
    judge: Judge

    @cached_property
    def s(self) -> Tensor:
        """Our own sketch."""
        return self.sketch(self.w)

    @cached_property
    def radius(self) -> float:
        return self.config.radius_factor(self.round) * norm(self.w)

    @cached_property
    def sketch_radius(self) -> float:
        return self.config.radius_factor(self.round) * norm(self.s)

    def assumed_attackers(self, degree: int) -> int:
        return share_of(self.config.assumed_share, degree)


class Rule:
    """Pulls everyone, keeps everything, and mixes with α. Override the parts that differ.

    Models are summed as they arrive, so memory does not grow with the degree.
    """

    uses_sketches = False
    needs_judge = False
    context: Context

    def __init__(self, config: Config) -> None:
        self.config = config
        self.memory: dict[str, Tensor] = {}  # checkpointed with the node
        self._sum: Tensor | None = None
        self.added: list[int] = []

    def begin(self, context: Context) -> None:
        self.context = context
        self.added = []

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        """Whose model to pull. `sketches` has all the neighbours' if `uses_sketches` is set."""
        return dict.fromkeys(neighbours, Verdict(True))

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        """Whether to keep a pulled model, which is finite and `distance` away from ours."""
        return Verdict(True, distance=distance)

    def malformed(self, rank: int) -> None:
        """Told instead of `verify` when a pulled model is not a model at all."""

    def add(self, rank: int, model: Tensor) -> None:
        if self._sum is None:
            self._sum = model.clone()
        elif self.added:
            self._sum.add_(model)
        else:
            self._sum.copy_(model)
        self.added.append(rank)

    def own_weight(self) -> float:
        return self.config.alpha

    def mix(self) -> list[int]:
        """Changes `context.w` in place, and returns the ranks that went into it."""
        if self.added and self._sum is not None:
            own = self.own_weight()
            blend(self.context.w, own, self._sum, (1 - own) / len(self.added))
        return self.added

    def concern(self, degree: int) -> str | None:
        """A warning if the rule's own condition fails with this many neighbours."""
        return None


class HoldingRule(Rule):
    """A rule that needs all the pulled models at once."""

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._held: dict[int, Tensor] = {}

    def add(self, rank: int, model: Tensor) -> None:
        self._held[rank] = model.clone()

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        """The new parameters, and the ranks that went into them. `models` is never empty."""
        raise NotImplementedError

    def mix(self) -> list[int]:
        models, self._held = self._held, {}
        if not models:
            return []
        result, ranks = self.combine(self.context.w, models)
        self.context.w.copy_(result)
        return ranks
