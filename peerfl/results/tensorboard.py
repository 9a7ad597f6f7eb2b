"""A node's metrics for TensorBoard, which is an optional extra."""

from pathlib import Path
from typing import TYPE_CHECKING

from peerfl.results.record import Record, scores
from peerfl.support.extras import require

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def require_tensorboard() -> None:
    require("--tensorboard", "tensorboard", "tensorboard")


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        require_tensorboard()
        self._path = folder / "tensorboard"
        self._writer: SummaryWriter | None = None

    def add(self, record: Record) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run may do rounds again, and the purge hides their earlier points.
        self._writer = self._writer or SummaryWriter(str(self._path), purge_step=record["round"])
        values = scores(record) | {"mixed": len(record["mixed"])}
        values |= {"bytes_sent": record["bytes_sent"], "bytes_received": record["bytes_received"]}
        values |= {f"seconds/{phase}": value for phase, value in record["seconds"].items()}
        values |= {f"metrics/{name}": value for name, value in record.get("metrics", {}).items()}
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name, value, record["round"])
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
