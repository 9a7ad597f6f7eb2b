"""A node's metrics for TensorBoard, which is an optional extra."""

import importlib.util
from pathlib import Path

from peerfl.errors import InputError
from peerfl.results.folder import Record

SCALARS = ("accuracy", "loss", "attack_success_rate", "bytes_sent", "bytes_received")


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the package of that name: pip install tensorboard")


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        require_tensorboard()
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"))

    def add(self, record: Record) -> None:
        values = {name: record[name] for name in SCALARS} | {"mixed": len(record["mixed"])}
        values |= {f"seconds/{phase}": value for phase, value in record["seconds"].items()}
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name, value, record["round"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
