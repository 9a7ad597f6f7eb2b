"""Attacks crafted for each victim, from the victim's own model."""

from torch import Tensor

from peerfl.attacks.base import Attack, View
from peerfl.defense.vectors import mean_of, with_length


class Dissensus(Attack):
    """Together, the attackers cancel the pull of the victim's honest neighbours (He et al.)."""

    def aim(self, view: View, victim: int) -> Tensor:
        return view.model_of(victim).add(dissent(view, victim), alpha=self.scale)


def dissent(view: View, victim: int) -> Tensor:
    """The offset that, from every attacker, leaves the neighbours' mean at the victim's model."""
    model, attackers = view.model_of(victim), view.own.config.attackers
    neighbours = view.topology.neighbours(victim, view.own.round)
    honest = [view.model_of(j) for j in neighbours if j not in attackers]
    return (model - mean_of(honest or [model])) * (len(honest) / (len(neighbours) - len(honest)))


class _InsideRadius(Attack):
    """Moves the victim's model in a harmful direction, by `scale` times its radius."""

    default_scale = 0.99

    def direction(self, view: View, model: Tensor) -> Tensor:
        raise NotImplementedError

    def aim(self, view: View, victim: int) -> Tensor:
        model = view.model_of(victim)
        return model + with_length(self.direction(view, model), self.scale * view.radius_of(victim))


class Noise(_InsideRadius):
    def direction(self, view: View, model: Tensor) -> Tensor:
        return view.noise()


class Shrink(_InsideRadius):
    def direction(self, view: View, model: Tensor) -> Tensor:
        return -model


class Reverse(_InsideRadius):
    def direction(self, view: View, model: Tensor) -> Tensor:
        return -view.honest.step


class Ascent(_InsideRadius):
    def direction(self, view: View, model: Tensor) -> Tensor:
        return view.data.gradient(model)
