"""Refuses neighbours whose models obey a pattern far more than ours does.

The reference is our model before this round's training, which is free of our own step's noise.
"""

import math
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peerfl.defense.backdoor import search
from peerfl.defense.backdoor.search import Candidates, TriggerInversion
from peerfl.defense.backdoor.space import InputSpace
from peerfl.defense.base import Context
from peerfl.defense.vectors import distance, norm
from peerfl.learning.judge import without_cudnn
from peerfl.learning.triggered import TriggeredModel

EXAGGERATION = 3.0  # of the neighbours' mean offset, in the probe
LONGEST_OFFSET = 3.0  # in the probe, in units of the median, so that nobody drowns the others
TEST_ROWS = 8
# An honest model's logit shift is below the sum of these parts, which scale with a round's changes.
DISAGREEMENT = 1.05  # times how far its scores differ from ours on clean inputs
BACKGROUND = 2.5  # times the lower quartile of all neighbours' logit shifts, on all patterns
FLOOR = 0.01  # in log-odds, above rounding
IN_SETTLING = 0.5  # of the last training round's usual allowance is always allowed
WIDEST = 2.0  # the most disagreement that counts, in units of the usual
DECAY = 0.5  # of suspicion, at each meeting
STRONGEST = 3.0  # the most that one anomaly score counts, so that a false alarm fades
PLAIN = 1.5  # an anomaly score that is enough at a single meeting
CERTAIN = 1.8  # suspicion from which we unlearn what the neighbour was caught with
UNLEARNT = 0.5  # the share of our own response that one step takes away
UNLEARNING_ROWS = 16
SHOWN = 8  # classes whose pattern is kept for the report
CANDIDATE_KEYS = ("directions", "classes", "compact")  # as checkpoints name the fields


class Finding(NamedTuple):
    suspicion: float  # above 1, the neighbour is refused
    target: int  # the class

    @property
    def refuses(self) -> bool:
        return self.suspicion > 1

    @property
    def reason(self) -> str:
        return f"suspected backdoor for class {self.target}"

    def record(self) -> dict[str, float]:
        return {"suspicion": self.suspicion} | ({"class": self.target} if self.refuses else {})


class AntiBackdoor:
    def __init__(self, model: TriggeredModel) -> None:
        self.model, self.space = model, InputSpace(model.features)
        self.memory: dict[str, Tensor] = {}  # checkpointed with the node
        self.findings: dict[int, Finding] = {}  # of the latest round

    def examine(self, context: Context, models: dict[int, Tensor]) -> dict[int, Finding]:
        self._caught: list[int] = []  # patterns, for `unlearn`
        self.findings = {}
        if not models:
            return {}
        offered = list(models.values())
        # One switch to eval mode, where each trial would make its own.
        with self.model.replica.trying(context.w):
            rows = self.invert_triggers(context, _probe(context.start, offered), context.start)
            step_ratios = [context.step_ratio(rank) for rank in models]
            scores = self.anomaly_scores(
                context.start, context.w, offered, step_ratios, rows, context.settling
            )
        strengths, indices = scores.max(dim=1)
        meetings = zip(models, strengths.tolist(), indices.tolist(), strict=True)
        self.findings = findings = {
            rank: self._judge(rank, strength, index, whole=rank not in context.incomplete)
            for rank, strength, index in meetings
        }
        certain = [at for at, each in enumerate(findings.values()) if each.suspicion >= CERTAIN]
        self._caught = (scores[certain] >= PLAIN).any(dim=0).nonzero().flatten().tolist()
        return findings

    def unlearn(self, context: Context) -> None:
        """After the mix, lowers our own response to the patterns that neighbours were caught with.

        Some of a backdoor is mixed in before it shows. A Polyak step needs no learning rate, and
        is kept no longer than our training's.
        """
        if not self._caught:
            return
        patterns, classes = self.patterns()[self._caught], self.memory["classes"][self._caught]
        count = min(UNLEARNING_ROWS, max(1, self.model.batch_size // 2))
        order = np.random.default_rng(context.private_seed("unlearn"))
        rows = torch.from_numpy(order.permutation(self.model.size)[:count])
        gradient, loss = torch.zeros_like(context.w), 0.0
        with self.model.replica.trying(context.w), torch.enable_grad(), without_cudnn():
            for pattern, target in zip(patterns.split(1), classes.tolist(), strict=True):
                scores = self.model.present_scores(rows, search.with_blank(pattern))
                if (response := search.responses(scores)[0, target]) > 0:
                    gradient += self.model.weight_gradient(response.square())
                    loss += response.item() ** 2
        if 0 < (slope := norm(gradient)) < math.inf:
            length = min(UNLEARNT * 2 * loss / slope, distance(context.w, context.start))
            context.w.sub_(gradient, alpha=length / slope)

    def invert_triggers(self, context: Context, probe: Tensor, reference: Tensor) -> Tensor:
        """Improves the patterns, and returns fresh rows to test models on."""
        inversion = TriggerInversion(
            self.model, self.space, probe, reference, context.private_seed("patterns")
        )
        turn = context.round + context.phase("classes")
        self.memory |= zip(CANDIDATE_KEYS, inversion.improve(self.candidates, turn), strict=True)
        return inversion.rows(TEST_ROWS)

    @property
    def candidates(self) -> Candidates | None:
        known = "directions" in self.memory
        return Candidates(*(self.memory[name] for name in CANDIDATE_KEYS)) if known else None

    def patterns(self) -> Tensor:
        return self.space.patterns(self.memory["directions"], self.memory["compact"])

    def anomaly_scores(
        self,
        reference: Tensor,
        own: Tensor,
        models: list[Tensor],
        step_ratios: list[float],
        rows: Tensor,
        settling: bool = False,
    ) -> Tensor:
        """By model and pattern, the logit shift in units of what an honest model is allowed.

        A liar could raise its allowance by disagreeing more, so that is capped by the median's, or
        by our `own` model's. The cap grows with the step ratio, since a large site moves further.
        """
        classes, patterns = self.memory["classes"], search.with_blank(self.patterns())
        scores = self.model.scores([reference, own, *models], rows, patterns)
        changes = scores[1:] - scores[0]
        shift = search.of_classes(search.responses(changes[1:]), classes)
        disagreement = changes[:, 0].square().mean(dim=(1, 2)).sqrt()
        usual = disagreement[0].maximum(disagreement.nanmedian())
        background = shift.abs().nanquantile(0.25, interpolation="lower")
        capped = disagreement[1:].fmin(WIDEST * usual * usual.new_tensor(step_ratios))
        allowed = DISAGREEMENT * capped + BACKGROUND * background + FLOOR
        # As models converge, what is left between them would look more and more like a trigger.
        if settling and "allowed" in self.memory:
            allowed = allowed.fmax(IN_SETTLING * self.memory["allowed"].to(allowed))
        elif not settling:
            self.memory["allowed"] = allowed.nanmedian()
        # A model whose scores overflow cannot be cleared.
        return (shift / allowed[:, None]).nan_to_num(STRONGEST, STRONGEST)

    def _judge(self, rank: int, score: float, index: int, whole: bool) -> Finding:
        key = f"suspicion/{rank}"
        earlier, target = self.memory[key].tolist() if key in self.memory else (0.0, 0)
        if score > 1 or earlier <= 1:
            target = int(self.memory["classes"][index])
        average = DECAY * earlier + (1 - DECAY) * min(max(score, 0), STRONGEST)
        if not whole:  # the trigger may have been in the part that did not come
            average = max(average, earlier)
        self.memory[key] = torch.tensor([average, target], dtype=torch.float64)
        finding = Finding(max(average, min(score, STRONGEST) / PLAIN), int(target))
        if finding.refuses and score > 1:
            self._keep(finding.target, score, index)
        return finding

    def _keep(self, target: int, score: float, index: int) -> None:
        """Keeps the pattern with the highest score, for each of the `SHOWN` worst classes."""
        memory = self.memory
        if score > float(memory.get(f"evidence/{target}", 0)):
            memory[f"evidence/{target}"] = torch.tensor([score])
            memory[f"pattern/{target}"] = self.patterns()[index].to("cpu", copy=True)
            kept = [key.removeprefix("evidence/") for key in memory if key.startswith("evidence/")]
            kept.sort(key=lambda name: -float(memory[f"evidence/{name}"]))
            for name in kept[SHOWN:]:
                del memory[f"evidence/{name}"], memory[f"pattern/{name}"]

    def found(self) -> dict[str, Tensor]:
        """The patterns for which neighbours were refused, and their anomaly scores, by class."""
        return {k: v for k, v in self.memory.items() if k.startswith(("pattern/", "evidence/"))}


def _probe(reference: Tensor, models: list[Tensor]) -> Tensor:
    """Exaggerates what the neighbours add. Honest noise averages out, and a backdoor does not."""
    lengths = [distance(reference, model) for model in models]
    limit, probe = LONGEST_OFFSET * median_low(lengths), reference.clone()
    for model, length in zip(models, lengths, strict=True):
        weight = EXAGGERATION / len(models) * (limit / length if length > limit else 1.0)
        probe.add_(model, alpha=weight).sub_(reference, alpha=weight)
    return probe


def limitations(model: TriggeredModel) -> Iterator[str]:
    """Warnings of the inputs on which the defence gives little or no protection."""
    if model.embedding is not None:
        yield (
            "--anti-backdoor gives no reliable protection on tokens: it can only search among "
            "their embeddings"
        )
    if model.skips_inputs:
        yield (
            "--anti-backdoor searches only the largest floating-point input, and gives no "
            "protection against a trigger in the others"
        )
