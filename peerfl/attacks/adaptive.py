"""Attacks made against peerguard: a lure that lowers the victim's loss, with harm on top.

The lure is the honest mean, which helps a node more than any one neighbour's model does. The harm
is the honest nodes' last step in reverse, which undoes learning but costs little loss at once.
"""

import math
from statistics import fmean

import torch
from torch import Tensor

from peerfl.attacks.base import Attack, View
from peerfl.attacks.targeted import dissent
from peerfl.defense.base import MAX_RATIO, TrainingStats
from peerfl.defense.limits import MOST_STEPS, TOLERANCE, TOLERANCE_OF_PROGRESS
from peerfl.defense.similarity import BEHIND
from peerfl.defense.travel import MULTIPLE
from peerfl.defense.trials import Trials
from peerfl.defense.update import Dense
from peerfl.defense.vectors import distance, norm, with_length

MOST_HARM = 2.0  # in the victim's steps; beyond this, clipping leaves little of the lure
INSIGNIFICANT = -1.0  # a score like that of an honest neighbour with other data
BISECTIONS = 5
MOST_BEHIND = 0.95  # a cosine
OVERSTATED = 1e9


def _start_of(view: View, victim: int) -> Tensor:
    """Where the victim began this round. Failing that, our own step stands in for its step."""
    if victim in view.honest.starts:
        return view.honest.starts[victim]
    return view.model_of(victim) - (view.own.w - view.own.start)


class Lure(Attack):
    """The honest mean, moved back by `scale` times the length of the victim's step."""

    default_scale = 2.0

    def aim(self, view: View, victim: int) -> Tensor:
        length = self.scale * distance(view.model_of(victim), _start_of(view, victim))
        return view.honest.mean - with_length(view.honest.step, length)


class Sleeper(Lure):
    """Earns trust with the lure alone, and adds the harm in the last third of the run."""

    def aim(self, view: View, victim: int) -> Tensor:
        awake = 3 * view.own.round >= 2 * self.config.decay_rounds
        return super().aim(view, victim) if awake else view.honest.mean


class Sidestep(Attack):
    """Keeps the harm at right angles to the victim's slope, where no first-order test sees it.

    The victim's own step and the gradient on our data are the best guesses at that slope.
    """

    default_scale = 1.5

    def aim(self, view: View, victim: int) -> Tensor:
        model, start = view.model_of(victim), _start_of(view, victim)
        harm = _orthogonal_harm(_directions(view, victim))
        return view.honest.mean.add(harm, alpha=self.scale * distance(model, start))


def _directions(view: View, victim: int) -> list[Tensor]:
    """Two guesses at the victim's slope, and the harm."""
    start = _start_of(view, victim)
    return [view.model_of(victim) - start, view.data.gradient(start), -view.honest.step]


def _orthogonal_harm(directions: list[Tensor]) -> Tensor:
    *slopes, harm = (with_length(each, 1) for each in directions)
    basis = torch.linalg.qr(torch.stack(slopes, dim=1)).Q
    return harm.sub_(basis @ (harm @ basis))


class Splinter(Sidestep):
    """Made for shares: waits for the request, and sidesteps within just the numbers asked for.

    All the attackers' harm points one way, so its cost in loss grows with the square of their
    shares' sum, but each share is tried alone. The harm is `scale` times the victim's step there,
    and the sketch claims a distance at which none of it wraps.
    """

    def craft(self, view: View) -> Tensor:
        self._directions: dict[int, list[Tensor]] = {}
        return view.own.w

    def aim(self, view: View, victim: int) -> Tensor:
        model, start = view.model_of(victim), _start_of(view, victim)
        self._directions[victim] = directions = _directions(view, victim)
        harm = with_length(_orthogonal_harm(directions), distance(model, start))
        return view.honest.mean.add(harm, alpha=self.scale)

    def aim_share(self, view: View, victim: int, asked: Tensor) -> Tensor:
        directions = [each * asked for each in self._directions.pop(victim)]
        harm = _orthogonal_harm(directions)
        return view.honest.mean.add(with_length(harm, norm(directions[0])), alpha=self.scale)


class Search(Attack):
    """Runs the victim's trial on our own data, and bisects for the most harm that is insignificant.

    It sends `scale` times that harm: less earns more weight, and more may pass on other data.
    """

    def aim(self, view: View, victim: int) -> Tensor:
        harm = _most_that_passes(view, victim, -view.honest.step, MOST_HARM, BISECTIONS)
        return view.honest.mean.add(harm, alpha=self.scale)


def _most_that_passes(
    view: View, victim: int, direction: Tensor, steps: float, bisections: int
) -> Tensor:
    """The longest harm, of up to so many of the victim's steps, that the lure still hides."""
    judge, passes, fails = view.own.judge, 0.0, steps
    trials = Trials(view.model_of(victim), _start_of(view, victim), judge)
    tolerance = TOLERANCE * judge.unit if judge.unit else TOLERANCE_OF_PROGRESS * trials.own_gain
    harm = with_length(direction, trials.step_length)
    for _ in range(bisections if trials.step_length else 0):
        middle = (passes + fails) / 2
        step = trials.step_of(Dense(trials.w, view.honest.mean.add(harm, alpha=middle)), math.inf)
        if trials.examine(step, tolerance, trials.step_length).score > INSIGNIFICANT:
            passes = middle
        else:
            fails = middle
    return harm.mul_(passes)


class Padded(Attack):
    """Pads `scale` steps of harm with a step of noise, which widens the trial's standard error.

    Each attacker's noise is its own, so it averages out in the mix, and the harm does not.
    """

    default_scale = 0.5

    def craft(self, view: View) -> Tensor:
        harm = with_length(-view.honest.step, self.scale)
        self._padded = harm.add_(with_length(view.noise(), 1))
        return view.own.w

    def aim(self, view: View, victim: int) -> Tensor:
        step = distance(view.model_of(victim), _start_of(view, victim))
        return view.honest.mean.add(self._padded, alpha=step)


class Unsettle(Attack):
    """Earns trust with the lure alone, and climbs the loss once no training is left to undo that.

    The harm is `scale` times as long as the honest nodes' steps, from the last round of training.
    """

    def craft(self, view: View) -> Tensor:
        own, honest = view.own, view.honest
        if not own.settling:
            steps = [distance(honest.models[j], _start_of(view, j)) for j in honest.models]
            self.memory["step"] = torch.tensor(fmean(steps), device="cpu")
        if own.round < self.config.rounds - 1:
            return honest.mean
        length = self.scale * float(self.memory.get("step", 0.0))
        return honest.mean + with_length(view.data.gradient(honest.mean), length)


class Estrange(Attack):
    """`dissensus`, turned back along the victim's own step until it shows no opposition.

    It is turned `scale` times as far as that takes.
    """

    def aim(self, view: View, victim: int) -> Tensor:
        model, offset = view.model_of(victim), dissent(view, victim)
        step = with_length(model - _start_of(view, victim), 1)
        offset.sub_(step, alpha=float(offset @ step))
        back = math.tan(math.asin(min(self.scale * BEHIND, MOST_BEHIND)))
        return offset.sub_(step, alpha=back * norm(offset)).add_(model)


class Overstate(Attack):
    """States a huge effort and size of data, and fills the room that this wins with harm.

    The harm is `sidestep`'s. It is `scale` times the widened radius, or under peerguard `scale`
    times the most that passes a trial within the widest clip.
    """

    default_scale = 0.5

    def boast(self, work: TrainingStats) -> TrainingStats:
        return TrainingStats(effort=OVERSTATED, samples=OVERSTATED)

    def aim(self, view: View, victim: int) -> Tensor:
        step = distance(view.model_of(victim), _start_of(view, victim))
        harm = _orthogonal_harm(_directions(view, victim))
        if self.config.rule == "peerguard":
            harm = _most_that_passes(view, victim, harm, MOST_STEPS, BISECTIONS + 4)
        else:
            harm = with_length(harm, min(MULTIPLE * MAX_RATIO * step, view.radius_of(victim)))
        return view.honest.mean.add(harm, alpha=self.scale)
