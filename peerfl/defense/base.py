"""What a rule is: whom to pull, whether to keep what was pulled, and how to mix.

In each round the exchange calls `begin`, `screen`, then `receive` and `add_update` for one update
after another, in any order, then `finish` and `end_round`. For whole models, those call the simpler
hooks `verify`, `add` and `mix`. A rule sees parameters only, as flat float32 vectors.
Never change a neighbour's sketch or model. A model is lent for the call: copy it to keep it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense import safety
from peerfl.defense.sketch import CountSketch
from peerfl.defense.update import Sparse, Update, add_mean
from peerfl.defense.vectors import blend, norm
from peerfl.errors import InputError
from peerfl.learning.judge import Trial
from peerfl.support.randomness import derive

NEAREST = "nearest, as nobody passed"  # why a model was mixed in although it failed
TOO_FEW = "too few models to withstand the assumed attackers"
MAX_RATIO = 20.0  # the most that a neighbour's reported work counts, in multiples of our own


class Verdict(NamedTuple):
    passed: bool
    reason: str = ""  # why not
    distance: float | None = None
    threshold: float | None = None


class TrainingStats(NamedTuple):
    """The training stats that a node reports. Nobody can check them, and 0 means unknown."""

    effort: float = 0.0  # the sum of its steps' learning rates, momentum included
    samples: float = 0.0  # the size of its data


class Judge(Protocol):
    """Tries parameters on the node's own data. Lower is better."""

    unit: float | None  # the natural scale of a trial's losses, if they have one

    def begin(self, round: int) -> None:
        """Told before each round."""

    def batch_loss(self, parameters: Tensor) -> float:
        """The loss on one batch, the same throughout a round."""

    def balanced_loss(self, parameters: Tensor) -> float:
        """The loss on a larger sample, in which every class counts alike."""

    def trial(self, parameters: Tensor) -> Trial: ...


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
    origin: Tensor | None = None  # the sketch of the shared initial weights, under --radius travel
    work: TrainingStats = field(default_factory=TrainingStats)
    reported: dict[int, TrainingStats] = field(
        default_factory=dict
    )  # the neighbours', if they are needed
    step_ratios: dict[int, float] = field(default_factory=dict)  # those that the rule has seen
    caught_up: bool = False  # whether the neighbours' median has just taken the place of `w`
    degree: int = 0  # the neighbours in this round's graph, whether or not they answer
    incomplete: set[int] = field(default_factory=set)  # those whose model arrived in part as noise

    @property
    def settling(self) -> bool:
        """Whether this round only mixes."""
        return self.round >= self.config.rounds

    @cached_property
    def s(self) -> Tensor:
        """Our own sketch."""
        return self.sketch(self.w)

    @cached_property
    def radius(self) -> float:
        """The paper's radius, whatever `--radius` is."""
        return self.config.radius_factor(self.round) * norm(self.w)

    @cached_property
    def sketch_radius(self) -> float:
        return self.config.radius_factor(self.round) * norm(self.s)

    def assumed_attackers(self, degree: int = 0) -> int:
        """f, among our neighbours or among `degree` models if those are more.

        It never falls with the number of models that arrive, since the absent may be the honest.
        """
        safety.require_share(self.config, self.config.rule_option)
        return self.config.attackers_among(max(degree, self.degree))

    def private_seed(self, purpose: str) -> int:
        """A seed for this round, which between sites no neighbour can work out."""
        return derive(self.config.private_seed, purpose, self.rank, self.round)

    def phase(self, purpose: str, *keys: int) -> int:
        """A shift that hides a fixed schedule from the other sites. It is 0 in an experiment."""
        config = self.config
        return derive(config.private_seed, purpose, *keys) if config.is_deployed else 0

    def weight(self, rank: int) -> float:
        """How much a neighbour counts in a mean, where we count 1."""
        if self.config.weigh == "equal":
            return 1.0
        return min(max(self.reported[rank].samples, 1) / self.work.samples, MAX_RATIO)

    def step_ratio(self, rank: int, unknown: float = 1.0) -> float:
        """How many times longer than ours a neighbour's step may be, by default by its report."""
        if rank in self.step_ratios:
            return self.step_ratios[rank]
        ours, theirs = self.work.effort, self.reported.get(rank, TrainingStats()).effort
        return min(max(theirs / ours, 1.0), MAX_RATIO) if ours and theirs else unknown


class Rule:
    """Pulls everyone, keeps everything, and mixes with α. Override the parts that differ.

    Models are summed as they arrive, so memory does not grow with the degree.
    """

    # What the rule needs, and which settings it can honour. `capabilities.check` reads these.
    uses_sketches = False
    needs_judge = False
    holds_all_models = False
    assumes_attackers = False  # whether it reads --assumed-byzantine
    chooses_on_sketches = False  # whether `fewest_models` counts sketches, not pulled models
    holds_out_data = False  # whether some training samples are kept for the judge alone
    reads_effort = True  # whether a reported effort may widen --radius travel
    honours: tuple[str, ...] = ()  # of `capabilities.OPTIONAL`
    context: Context

    def __init__(self, config: Config) -> None:
        self.config = config
        self.memory: dict[str, Tensor] = {}  # checkpointed with the node
        self._sum: Tensor | None = None
        self.added: list[int] = []

    def begin(self, context: Context) -> None:
        self.context = context
        self.added = []
        self._shares: dict[int, Sparse] = {}

    def by_rank(self, name: str, initial: float, dtype: torch.dtype = torch.float64) -> Tensor:
        """`memory[name]`, with an entry for each rank. It grows as members join."""
        known = self.memory.get(name, torch.empty(0, dtype=dtype))
        if (missing := self.context.config.nodes - len(known)) > 0:
            known = self.memory[name] = torch.cat([known, known.new_full((missing,), initial)])
        return known

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        """Whose model to pull. `sketches` has all the neighbours' if `uses_sketches` is set."""
        return dict.fromkeys(neighbours, Verdict(True))

    def share_sizes(self, ranks: set[int]) -> dict[int, float]:
        """Under `--pull-budget`, the relative size of the share to ask of each neighbour."""
        return {rank: self.context.weight(rank) for rank in ranks}

    def receive(self, rank: int, update: Update) -> Verdict:
        """Whether to keep an update, which is finite."""
        if isinstance(update, Sparse):
            return Verdict(True, distance=update.distance)
        return checked(self, "verify", self.verify(rank, update.model, update.distance), Verdict)

    def add_update(self, rank: int, update: Update) -> None:
        if isinstance(update, Sparse):
            self._shares[rank] = update
            self.added.append(rank)
        else:
            self.add(rank, update.model)

    def late_refusals(self) -> dict[int, str]:
        """Once all have arrived, who is refused although `receive` passed it, and why."""
        return {}

    def finish(self) -> Iterable[int]:
        """Mixes the updates into `context.w`, and returns the ranks that went into it."""
        if not self._shares:
            return checked(self, "mix", self.mix(), Iterable)
        weight = self.context.weight
        shares = [(share, weight(rank) / share.fraction) for rank, share in self._shares.items()]
        add_mean(self.context.w, shares, 1 - self.own_share())
        return self.added

    def end_round(self) -> None:
        """Frees what is as large as a model, so that the next round's training has the room."""
        self._sum, self._shares = None, {}

    def record_of(self, rank: int) -> dict[str, float | None]:
        """Numbers for a neighbour's entry in the round's record."""
        if (trust := self.trust_in(rank)) is None:
            return {}
        return {"trust": float(trust) if math.isfinite(trust) else None}  # JSON has no NaN

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        """Whether to keep a pulled model, which is finite and `distance` away from ours."""
        return Verdict(True, distance=distance)

    def malformed(self, rank: int) -> None:
        """Told instead of `receive` when a pulled model is not a model at all."""

    def examined(self, rank: int, suspicion: float) -> None:
        """Told by --anti-backdoor, before `add`. Above a suspicion of 1, `add` is not called."""

    def add(self, rank: int, model: Tensor) -> None:
        weight = self.context.weight(rank)
        if self.added and self._sum is not None:
            self._sum.add_(model, alpha=weight)
        else:
            self._sum = torch.mul(model, weight, out=self._sum)
        self.added.append(rank)

    def own_weight(self) -> float:
        """Our own model's weight in the mix, if all nodes count alike."""
        return self.config.alpha

    def weight_in_mean(self, rank: int) -> float:
        """A neighbour's weight among those that were mixed in, which its buffers get too."""
        return self.context.weight(rank)

    def own_share(self) -> float:
        """Our own model's share of the mix: `own_weight`, adjusted for `--weigh`."""
        return self.weighed(self.own_weight())

    def weighed(self, own: float) -> float:
        if self.config.weigh == "equal" or not self.added:
            return own
        return own / (own + (1 - own) * fmean(map(self.context.weight, self.added)))

    def mix(self) -> list[int]:
        """Changes `context.w` in place, and returns the ranks that went into it."""
        if self.added and self._sum is not None:
            own, total = self.own_share(), sum(map(self.context.weight, self.added))
            blend(self.context.w, own, self._sum, (1 - own) / total)
        return self.added

    def trust_in(self, rank: int) -> float | None:
        """For the round's record, if the rule keeps such a number."""
        return None

    def warning(self, degree: int) -> str | None:
        """A warning if the rule's own condition fails with this many neighbours."""
        return None

    def fewest_models(self, degree: int) -> int:
        """How many neighbours' models it needs, if all the assumed attackers are among them."""
        return 0

    def is_enough(self, count: int, degree: int) -> bool:
        """Whether so many models may be mixed. An experiment may try a rule beyond its bounds."""
        fewest = self.fewest_models(degree)
        return count >= fewest or (count == degree and not self.config.expects_real_attackers)


class HoldingRule(Rule):
    """A rule that needs all the pulled models at once."""

    holds_all_models = True
    honours: tuple[str, ...] = ("nnm",)

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._held: dict[int, Tensor] = {}

    def add(self, rank: int, model: Tensor) -> None:
        self._held[rank] = model.clone()

    def end_round(self) -> None:
        super().end_round()
        self._held = {}

    def fewest_models(self, degree: int) -> int:
        """With ours, an honest majority."""
        assumes = self.assumes_attackers or self.config.nnm
        return 2 * self.config.attackers_among(degree) if assumes else 0

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        """The new parameters, and the ranks that went into them. `models` is never empty."""
        raise NotImplementedError

    def mix(self) -> list[int]:
        models, self._held = dict(sorted(self._held.items())), {}
        if not models:
            return []
        result, ranks = self.combine(self.context.w, models)
        self.context.w.copy_(result)
        return ranks


def checked(rule: Rule, method: str, value: Any, kind: type) -> Any:
    """What a rule's method returned. A user's wrong type would otherwise fail in our code."""
    if not isinstance(value, kind):
        raise InputError(
            f"{type(rule).__name__}.{method} gave {type(value).__name__} "
            f"where {kind.__name__} is expected"
        )
    return value
