"""The private folder through which `peerfl run` and its nodes speak. It has no part in a round."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from peerfl.support.files import write_atomically

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Launch:
    folder: Path
    launcher: int  # its process id

    def environment(self) -> dict[str, str]:
        return {"PEERFL_LAUNCH": f"{self.launcher}:{self.folder}"}

    @staticmethod
    def current() -> "Launch | None":
        launcher, _, folder = os.environ.get("PEERFL_LAUNCH", "").partition(":")
        return Launch(Path(folder), int(launcher)) if folder else None

    @property
    def rendezvous(self) -> str:
        return (self.folder / "world").as_uri()

    @property
    def log(self) -> Path:
        """What torchrun itself says."""
        return self.folder / "torchrun.log"

    @property
    def abandoned(self) -> bool:
        try:
            dead = psutil.Process(self.launcher).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        return dead or not self.folder.exists()

    def swap_ports(self, rank: int, nodes: int, port: int) -> list[int]:
        """Each node has bound its own port already, so two runs cannot pick the same."""
        write_atomically(self.folder / f"port-{rank}", str(port))
        return [self._await_number(self.folder / f"port-{j}") for j in range(nodes)]

    def stop_after(self, rounds: Callable[[], int]) -> int:
        """Names the number of rounds that all nodes finish.

        Nodes hold at their next round's start meanwhile, so that none slips past the number.
        """
        (self.folder / "hold").touch()
        count = rounds()
        write_atomically(self.folder / "stop", str(count))
        return count

    @property
    def is_stopping(self) -> bool:
        return (self.folder / "hold").exists()

    def stops_before(self, round: int) -> bool:
        return self.is_stopping and round >= self._await_number(self.folder / "stop")

    def _await_number(self, path: Path) -> int:
        while not path.exists():
            if self.abandoned:
                raise KeyboardInterrupt
            time.sleep(POLL_SECONDS)
        return int(path.read_text())
