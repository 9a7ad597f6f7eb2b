"""The base class of a filter that stands between the exchange and a rule."""

from collections.abc import Iterable

from torch import Tensor

from peerfl.defense.base import Rule, Verdict
from peerfl.defense.update import Update


class Wrapper:
    """Passes one round's updates on to a rule, or to another wrapper. Override what differs."""

    def __init__(self, inner: "Rule | Wrapper") -> None:
        self.inner = inner
        self.rule: Rule = inner.rule if isinstance(inner, Wrapper) else inner

    def receive(self, rank: int, update: Update) -> Verdict:
        return self.inner.receive(rank, update)

    def add_update(self, rank: int, update: Update) -> None:
        self.inner.add_update(rank, update)

    def late_refusals(self) -> dict[int, str]:
        return self.inner.late_refusals()

    def finish(self) -> Iterable[int]:
        return self.inner.finish()

    def end_round(self) -> None:
        self.inner.end_round()

    def record_of(self, rank: int) -> dict[str, float | None]:
        return self.inner.record_of(rank)


class HoldingWrapper(Wrapper):
    """Holds back the models that pass, until all have arrived."""

    def __init__(self, inner: Rule | Wrapper) -> None:
        super().__init__(inner)
        self._held: dict[int, Tensor] = {}

    def add_update(self, rank: int, update: Update) -> None:
        self._held[rank] = update.copy_of_model()

    def end_round(self) -> None:
        self.release()
        super().end_round()

    def release(self) -> dict[int, Tensor]:
        """The held models in their order of arrival, which are then no longer held."""
        held, self._held = self._held, {}
        return held
