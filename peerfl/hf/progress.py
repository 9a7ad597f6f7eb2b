"""Which round a Trainer's step belongs to, and what a Trainer's checkpoint keeps of that."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from peerfl.errors import InputError
from peerfl.support.files import replacing


@dataclass(frozen=True)
class Schedule:
    """Rounds by steps. A smaller batch makes more steps, and a round then takes more of them."""

    steps_per_round: Fraction
    max_steps: int

    @property
    def rounds(self) -> int:
        return math.ceil(self.max_steps / self.steps_per_round)

    def rounds_after(self, step: int) -> int:
        return self.rounds if step >= self.max_steps else step // self.steps_per_round

    def ends_round(self, step: int) -> bool:
        return self.rounds_after(step) > self.rounds_after(step - 1)

    def stretched(self, max_steps: int) -> Self:
        """The same number of rounds in another number of steps."""
        return type(self)(self.steps_per_round * max_steps / self.max_steps, max_steps)


@dataclass(frozen=True)
class Saved:
    """peerfl's file in a Trainer's checkpoint."""

    stretch: Fraction  # of a round, against `steps_per_round`
    lead: int  # rounds beyond those that the steps make, such as skipped ones
    state: dict[str, Tensor]

    def write(self, path: Path) -> None:
        numbers = torch.tensor([*self.stretch.as_integer_ratio(), self.lead], device="cpu")
        with replacing(path) as partial:
            safetensors.torch.save_file(self.state | {"progress": numbers}, partial)

    @classmethod
    def read(cls, path: Path) -> Self:
        """A checkpoint of release 0.1.0, or of a Trainer without the callback, has no such file."""
        if not path.exists():
            return cls(Fraction(1), 0, {})
        try:
            state = safetensors.torch.load(path.read_bytes())
            numerator, denominator, lead = state.pop("progress").tolist()
        except (SafetensorError, OSError, KeyError) as error:
            raise InputError(f"{path} is damaged ({error}); resume from another") from None
        return cls(Fraction(numerator, denominator), lead, state)


def saved_path(args: Any, state: TrainerState) -> Path:
    folder = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
    return Path(args.output_dir, folder, "peerfl.safetensors")
