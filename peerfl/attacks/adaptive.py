"""Attacks made against peerguard: a lure that lowers the victim's loss, with harm on top.

The lure is the honest mean, which helps a node more than any one neighbour's model does. The harm
is the honest nodes' last step in reverse, which undoes learning but costs little loss at once.
"""

import torch
from torch import Tensor

from peerfl.attacks.base import Attack, View
from peerfl.defense.base import MAX_RATIO, TrainingStats
from peerfl.defense.line_search import REACH, LineSearch, without_rescaling
from peerfl.defense.rules.peerguard import is_early
from peerfl.defense.travel import MULTIPLE
from peerfl.defense.update import Dense
from peerfl.defense.vectors import distance, norm, with_length

MOST_HARM = 4.0  # in the victim's steps; beyond this, clipping leaves little of the lure
BISECTIONS = 5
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
    """Keeps the harm at right angles to the victim's slope, so as not to lose in slope rank.

    The victim's own step and the gradient on our data are the best guesses at that slope.
    """

    default_scale = 1.5

    def aim(self, view: View, victim: int) -> Tensor:
        model, start = view.model_of(victim), _start_of(view, victim)
        harm = _orthogonal_harm(model, _directions(view, victim))
        return view.honest.mean.add(harm, alpha=self.scale * distance(model, start))


def _directions(view: View, victim: int) -> list[Tensor]:
    """Two guesses at the victim's slope, and the harm."""
    start = _start_of(view, victim)
    return [view.model_of(victim) - start, view.data.gradient(start), -view.honest.step]


def _orthogonal_harm(model: Tensor, directions: list[Tensor]) -> Tensor:
    *slopes, harm = (without_rescaling(with_length(each, 1), model) for each in directions)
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
        harm = with_length(_orthogonal_harm(model, directions), distance(model, start))
        return view.honest.mean.add(harm, alpha=self.scale)

    def aim_share(self, view: View, victim: int, asked: Tensor) -> Tensor:
        directions = [each * asked for each in self._directions.pop(victim)]
        harm = _orthogonal_harm(view.model_of(victim) * asked, directions)
        return view.honest.mean.add(with_length(harm, norm(directions[0])), alpha=self.scale)


class Search(Attack):
    """Runs the victim's test of gain on our own data, and bisects for the most harm that passes.

    It sends `scale` times that harm: less earns more weight, and more may pass on other data.
    """

    def aim(self, view: View, victim: int) -> Tensor:
        search = LineSearch(view.model_of(victim), _start_of(view, victim), view.own.judge)
        harm = with_length(-view.honest.step, search.step_length)
        passes = _most_that_passes(view, search, harm, MOST_HARM, BISECTIONS)
        return view.honest.mean.add(harm, alpha=self.scale * passes)


def _most_that_passes(
    view: View,
    search: LineSearch,
    harm: Tensor,
    fails: float,
    bisections: int,
    step_ratio: float = 1.0,
) -> float:
    """The greatest multiple of `harm` with which the lure still gains on our data."""
    baseline, passes = search.strict_baseline if is_early(view.own) else search.baseline(), 0.0
    for _ in range(bisections):
        middle = (passes + fails) / 2
        update = Dense(search.w, view.honest.mean.add(harm, alpha=middle))
        if search.probe(search.offset(update, step_ratio), baseline) > 0:
            passes = middle
        else:
            fails = middle
    return passes


class Overstate(Attack):
    """States a huge effort and size of data, and fills the room that this wins with harm.

    The harm is `sidestep`'s. It is `scale` times the most that passes peerguard's test of gain
    within its widened clip, or under another rule `scale` times the widened radius.
    """

    default_scale = 0.5

    def boast(self, work: TrainingStats) -> TrainingStats:
        return TrainingStats(effort=OVERSTATED, samples=OVERSTATED)

    def aim(self, view: View, victim: int) -> Tensor:
        model, start = view.model_of(victim), _start_of(view, victim)
        step = distance(model, start)
        harm = _orthogonal_harm(model, _directions(view, victim))
        if self.config.rule == "peerguard":
            search, harm = LineSearch(model, start, view.own.judge), with_length(harm, step)
            most = REACH * MAX_RATIO  # 15 times `search`'s range, hence four more bisections
            harm *= _most_that_passes(view, search, harm, most, BISECTIONS + 4, MAX_RATIO)
        else:
            harm = with_length(harm, min(MULTIPLE * MAX_RATIO * step, view.radius_of(victim)))
        return view.honest.mean.add(harm, alpha=self.scale)
