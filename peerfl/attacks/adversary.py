"""An attacker's outgoing side, which runs its attack and checks what that wants to send."""

from torch import Tensor

from peerfl.attacks.base import Attack, Knowledge, OwnData, View
from peerfl.defense.base import Context, TrainingStats
from peerfl.defense.update import Update
from peerfl.defense.vectors import mean_of
from peerfl.errors import InputError
from peerfl.protocol.codec import Codec, Request
from peerfl.protocol.sender import Sender, Shown
from peerfl.topology import Topology


class Adversary(Sender):
    phase, reciprocates = "attack", False

    def __init__(self, attack: Attack, topology: Topology, data: OwnData) -> None:
        self.attack, self.topology, self.data = attack, topology, data
        self.memory: dict[str, Tensor] = {}  # the honest models last pulled, and their mean before
        self.revealed: Knowledge | None = None  # set by an omniscient simulation
        self._pulled: dict[str, Tensor] = {}

    def show(self, own: Context, neighbours: list[int]) -> dict[int, Shown]:
        self._view = view = View(own, self.revealed or self._recall(own), self.topology, self.data)
        shown = dict.fromkeys(neighbours, self._checked(self.attack.craft(view), own))
        for victim in sorted(set(neighbours) - self.attack.attackers):
            if (aimed := self.attack.aim(view, victim)) is not None:
                shown[victim] = self._checked(aimed, own)
        return shown

    def serve(self, rank: int, shown: Tensor, codec: Codec, request: Request) -> Tensor:
        if rank in self.attack.attackers or (asked := codec.mask(request)) is None:
            return shown
        view = self._view
        aimed = self.attack.aim_share(view, rank, asked)
        return shown if aimed is None else self._sized(aimed, len(shown), "model", view.own)

    def buffers(self, own: Context, buffers: Tensor) -> Tensor:
        shown = self.attack.craft_buffers(buffers)
        return shown if shown is buffers else self._sized(shown, len(buffers), "buffers", own)

    def work(self, own: Context) -> TrainingStats:
        return self.attack.boast(own.work)

    @property
    def studies_models(self) -> bool:
        """Whether what it knows of the honest models comes from pulling them."""
        return self.attack.remembers and not self.revealed

    def observe(self, rank: int, update: Update) -> None:
        if self.studies_models and rank not in self.attack.attackers:
            self._pulled[str(rank)] = update.copy_of_model()

    def end_round(self, own: Context) -> None:
        del self._view
        if self._pulled:
            earlier = list(self._models().values())
            self.memory = self._pulled | {"before": mean_of(earlier or [own.start])}
            self._pulled = {}

    def _models(self) -> dict[int, Tensor]:
        ranks = sorted(int(key) for key in self.memory if key.isdecimal())
        return {rank: self.memory[str(rank)] for rank in ranks}

    def _recall(self, own: Context) -> Knowledge:
        if not self.memory:
            return Knowledge({own.rank: own.w}, own.start)
        before = self.memory["before"]
        self.memory = {key: value.to(own.w.device) for key, value in self.memory.items()}
        return Knowledge(self._models(), before.to(own.w.device))

    def _checked(self, crafted: Tensor | Shown, own: Context) -> Shown:
        """A message of the wrong size would crash its receiver, so none leaves here."""
        shown = crafted if isinstance(crafted, Shown) else Shown(crafted)
        model = self._sized(shown.model, len(own.w), "model", own)
        if shown.sketch is None:
            return Shown(model)
        return Shown(model, self._sized(shown.sketch, own.sketch.size, "sketch", own))

    def _sized(self, vector: object, size: int, what: str, own: Context) -> Tensor:
        if not isinstance(vector, Tensor) or vector.shape != (size,):
            found = f"shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else repr(vector)
            raise InputError(
                f"the attack {type(self.attack).__name__} must show a {what} as a vector "
                f"of {size} numbers, not {found}"
            )
        return vector.detach().to(own.w).contiguous()
