"""Lets every process of a script make the same calls, on an object that only the first one runs."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from torch import nn

from peerfl.config import Config
from peerfl.learning.replica import Replica

if TYPE_CHECKING:  # which would import FSDP
    from peerfl.parallel.replica import SiteReplica
    from peerfl.parallel.site import Site

Owner = TypeVar("Owner", bound="Shared")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Shared:
    """Without a site, it is an ordinary object."""

    config: Config
    _site: "Site | None" = None
    _site_replica: "SiteReplica | None" = None
    _shared: tuple[str, ...] = ()  # the attributes that all processes get after each call

    def _open_site(self, model: nn.Module, score: Callable[[nn.Module], Any] | None) -> None:
        from peerfl.parallel.part import Part
        from peerfl.parallel.site import Site
        from peerfl.parallel.tensors import require_whole_world

        require_whole_world(model)
        self._site = Site()
        self._site.take(Part(model, score))

    def _make_replica(self, model: nn.Module, on_loss: Callable[[str], object]) -> Replica:
        if not self._site:
            return Replica(model, personal=self.config.personal)
        from peerfl.parallel.replica import SiteReplica

        self._site.watchdog.on_loss = on_loss
        self._site_replica = SiteReplica(self._site, self._site.part, self.config.personal)
        return self._site_replica

    def _watch_site(self) -> None:
        """With the run's timeouts, which the other processes learn from their first call."""
        if self._site:
            self._site.watchdog.timeout = self.config.timeout
            self._site.watchdog.max_wait = self.config.max_wait

    def _close_site(self, failed: bool) -> None:
        if self._site:
            self._site.close(failed)
        if not self._is_first:
            vars(self)["is_open"] = False

    @property
    def _is_first(self) -> bool:
        return not (self._site and self._site.index)

    def _lead(self, call: Callable[[], Any]) -> Any:
        is_first_call = not hasattr(self, "config")
        if self._site_replica:
            self._site_replica.is_trained = True  # for all that we know
        result = call()
        if self._site_replica:
            self._site_replica.flush()
        settings = self.config.model_dump(mode="json") if is_first_call else None
        return result, settings, {name: getattr(self, name) for name in self._shared}


def together(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """The first process runs the method, with the others' help. All get its result or error."""

    @wraps(method)
    def call(self: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        site = self._site
        if not site or site.is_leading or not site.is_open:
            return method(self, *arguments, **keywords)
        led = site.together(lambda: self._lead(lambda: method(self, *arguments, **keywords)))
        result, settings, shared = led
        if site.index:
            vars(self).update(shared | ({"config": Config(**settings)} if settings else {}))
        return result

    return call


class shared(Generic[Result]):
    """A property of the first process. The others have its value, which hides it."""

    def __init__(self, getter: Callable[[Any], Result]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, owner: object, kind: type | None = None) -> Result:
        return self if owner is None else self._getter(owner)  # type: ignore[return-value]
