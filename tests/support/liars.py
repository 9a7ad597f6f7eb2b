"""Rules and attacks of a user's, for the tests of absent and misbehaving neighbours."""

import torch

import peerfl
from peerfl.attacks.adaptive import Overstate


class Nearest(peerfl.HoldingRule):
    """A user's rule that asks for f among the models that it holds."""

    def combine(self, w, models):
        ranked = sorted(models, key=lambda j: float((models[j] - w).norm()))
        kept = ranked[: max(0, len(models) - self.context.assumed_attackers(len(models)))]
        return torch.stack([w, *(models[j] for j in kept)]).mean(dim=0), kept


class OneFails(peerfl.Attack):
    """Three collude far away. The fourth's model is dropped, as an absent neighbour's would be."""

    def craft(self, view):
        return view.own.w * 0 + (torch.nan if view.own.rank == min(self.attackers) else 1000)


class Truthful(Overstate):
    """Shows the same models, and states its true work."""

    def boast(self, work):
        return work


class Scripted(peerfl.Attack):
    """Sends an honest sketch, and then what `act` says. Under modulo coding, far values wrap."""

    remembers = False
    act = "helps"

    def craft(self, view):
        model, sketch = view.own.w.clone(), view.own.s
        if self.act == "nan":
            model[:] = torch.nan
        elif self.act == "nan sketch":
            sketch = sketch * torch.nan
        elif self.act == "far":
            model += 1000 * view.noise()
        elif self.act == "far in part":
            model = self.aim_share(view, None, torch.ones_like(model))
        return peerfl.Shown(model, sketch)

    def aim_share(self, view, victim, asked):
        if self.act != "far in part":
            return None
        model, strips = view.own.w.clone(), len(asked) // 256
        first = int(asked.nonzero()[0]) % strips
        model[first::strips] += 1000 * view.noise()[first::strips]
        return model
