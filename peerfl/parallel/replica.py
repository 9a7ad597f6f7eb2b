"""A site's model as one vector, in the host memory of its first process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from peerfl.learning.replica import Replica
from peerfl.parallel import tensors
from peerfl.parallel.part import Part
from peerfl.parallel.site import Site


class SiteReplica(Replica):
    """Its `module` is a mirror of the model. The devices are written only when they are needed."""

    def __init__(self, site: Site, part: Part, personal: Sequence[str] = ()) -> None:
        self.site, self.part = site, part
        tensors.reshard(part.model)
        mirror = tensors.mirror_of(part.model)
        self._mirrored = part.host = dict(enumerate(tensors.state_of(mirror)))
        site.all("read", list(self._mirrored))
        self.is_trained = False  # the devices may be ahead of the mirror
        self._is_stale, self._is_trying = True, False  # or behind it, or hold other parameters
        super().__init__(mirror, own_storage=True, personal=personal)
        # A personal tensor may begin to train later.
        own = {id(each) for name, each in mirror.named_parameters() if name in self.personal}
        self._changing = [
            place
            for place, each in self._mirrored.items()
            if each.requires_grad or id(each) in own or not isinstance(each, nn.Parameter)
        ]

    def read(self) -> None:
        if self.is_trained and self.site.is_open:
            self.is_trained, live = False, self.part.state()
            self.site.all("read", self._changing)
            # The checks of training look at these.
            for place, tensor in self._mirrored.items():
                tensor.requires_grad = live[place].requires_grad
            for ours, theirs in zip(
                self.module.modules(), tensors.modules_of(self.part.model), strict=True
            ):
                ours.training = theirs.training
        super().read()

    def write(self) -> None:
        super().write()
        self._is_stale = True

    def load(self, state: dict[str, Tensor]) -> bool:
        self.read()
        self._is_stale = True
        return super().load(state)

    def score(self, loss_of: Callable[[nn.Module], float | Tensor]) -> Tensor:
        """Each process has the script's function, and its own examples."""
        losses = torch.cat([each.cpu() for each in self.site.all("score")])
        return losses.mean() if len(losses) == self.site.size else losses

    def flush(self) -> None:
        """Makes every process hold the mirror's weights."""
        if self._is_stale and not self._is_trying:
            self._is_stale = False
            self.site.all("write", self._changing)

    @contextmanager
    def trying(self, parameters: Tensor) -> Iterator[None]:
        if self.is_trained:
            self.read()
        with super().trying(parameters):  # which puts them into the mirror
            self.site.all("write", self._changing)
            self._is_stale = self._is_trying = True
            try:
                yield
            finally:
                self._is_trying = False
