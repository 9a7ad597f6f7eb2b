"""The wrapper through which `--anti-backdoor` acts on a round."""

from peerfl.defense.backdoor.guard import AntiBackdoor
from peerfl.defense.base import Rule
from peerfl.defense.update import Dense
from peerfl.defense.wrapper import HoldingWrapper, Wrapper
from peerfl.support.stopwatch import Stopwatch


class BackdoorFilter(HoldingWrapper):
    """Examines the models that the rule has passed, and lets it add those that are cleared."""

    def __init__(self, inner: Rule | Wrapper, guard: AntiBackdoor, watch: Stopwatch) -> None:
        super().__init__(inner)
        self.guard, self.watch = guard, watch

    def late_refusals(self) -> dict[int, str]:
        context, models, refusals = self.rule.context, self.release(), {}
        with self.watch("anti-backdoor"):
            for rank, finding in self.guard.examine(context, models).items():
                self.rule.examined(rank, finding.suspicion)
                if finding.refuses:
                    refusals[rank] = finding.reason
                else:
                    self.inner.add_update(rank, Dense(context.w, models[rank]))
        return refusals | super().late_refusals()

    def end_round(self) -> None:
        super().end_round()
        with self.watch("anti-backdoor"):
            self.guard.unlearn(self.rule.context)

    def record_of(self, rank: int) -> dict[str, float | None]:
        finding = self.guard.findings.get(rank)
        return {**super().record_of(rank), **(finding.record() if finding else {})}
