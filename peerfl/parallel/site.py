"""How a site's first process has the others work."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from peerfl.errors import InputError, PeerflError
from peerfl.parallel.messages import pack, unpack
from peerfl.parallel.watchdog import Watchdog
from peerfl.support import heartbeat

ARRIVAL = timedelta(minutes=30)  # as torch waits for a process by default
FOREVER = timedelta(days=365)  # the watchdog ends a wait that is in vain
RETURN, RAISE = "return", "raise"
_numbers = count()  # of this process's sites, which all its fellows make in the same order


class Site:
    """The processes of torch's default group. Each has a `part`, whose methods the first calls."""

    part: Any
    was_told = False  # of an error in the first process

    def __init__(self) -> None:
        world: Any = dist.group.WORLD
        self.index, self.size = world.rank(), world.size()
        self.is_open, self.is_leading, self._is_busy, self._done = True, False, False, 0
        store = dist.PrefixStore(f"peerfl/site-{next(_numbers)}", world.get_group_store())

        def group(name: str) -> Any:
            """One that torch does not know of, so that the script may destroy its own first."""
            return dist.ProcessGroupGloo(
                dist.PrefixStore(name, store), self.index, self.size, ARRIVAL
            )

        self._group = group("messages")
        self._watched = {world}
        self.watchdog = Watchdog(group("watchdog"), self._position)

    def take(self, part: Any) -> None:
        self.part, self._watched = part, self._watched | part.groups()

    def _position(self) -> int:
        """Our own calls and torch's collectives, of which all processes make equally many."""
        return self._done + sum(each._get_sequence_number_for_group() for each in self._watched)

    def all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls it in every process, and returns what each returned."""
        return self.each(method, [arguments] * self.size)

    def each(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Likewise, with other arguments for each process."""
        self._is_busy = True
        for index in range(1, self.size):
            self._send(index, [method, arguments[index]])
        results = [self._work(method, arguments[0]), *map(self._receive, range(1, self.size))]
        self._is_busy = False
        return results

    def together(self, lead: Callable[[], Any]) -> Any:
        """The first process runs `lead`, while the others work for it. All get its result."""
        self._done += 1
        try:
            return self._follow() if self.index else self._lead(lead)
        except BaseException:
            if self._is_busy:  # so the others cannot be told
                self.close(failed=True)
            if self.watchdog.loss:
                raise PeerflError(self.watchdog.loss) from None
            raise

    def _lead(self, lead: Callable[[], Any]) -> Any:
        self.is_leading = True
        try:
            result = lead()
        except Exception as error:
            if not self._is_busy:
                self._tell(RAISE, [isinstance(error, InputError), str(error)])
            raise
        finally:
            self.is_leading = False
        self._tell(RETURN, result)
        return result

    def _tell(self, kind: str, content: Any) -> None:
        self._is_busy = True
        for index in range(1, self.size):
            self._send(index, [kind, content])
        self._is_busy = False

    def _follow(self) -> Any:
        self._is_busy = True
        while (message := self._receive(0))[0] not in (RETURN, RAISE):
            self._send(0, self._work(*message))
        self._is_busy, (kind, content) = False, message
        if kind == RAISE:
            self.was_told = True
            raise (InputError if content[0] else PeerflError)(content[1])
        return content

    def _work(self, method: str, arguments: Sequence[Any]) -> Any:
        result = getattr(self.part, method)(*arguments)
        self._done += 1
        heartbeat.beat()
        return result

    def _send(self, index: int, message: Any) -> None:
        content = torch.frombuffer(bytearray(pack(message)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(content)], device="cpu"), content):
            self._group.send([tensor], index, 0).wait(FOREVER)

    def _receive(self, index: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([size], index, 0).wait(FOREVER)
        content = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._group.recv([content], index, 0).wait(FOREVER)
        return unpack(content.numpy().tobytes())

    def close(self, failed: bool = False) -> None:
        """After a failure, a process that does not close too is ended."""
        self.is_open = False
        self.watchdog.close(failed)
