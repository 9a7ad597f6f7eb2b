"""privacy.json: what a site has spent, with all that an outside accountant needs to confirm it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from peerfl.config import Config
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.support.files import write_atomically

WITHHELD = "its cause was printed at the site; --epsilon stores none"
FILE = "privacy.json"
Part = Literal["training", "judging", "test"]  # no unit has rows in two


class Mechanism(BaseModel):
    """A Poisson-subsampled Gaussian mechanism. Its noise is relative to its sensitivity."""

    model_config = ConfigDict(allow_inf_nan=False)
    rows: list[Part]
    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    steps: int = Field(default=0, ge=0)  # spent, or about to be
    planned_steps: int = Field(ge=0)


class Spending(BaseModel):
    """`epsilon` is the greatest of the parts', each over the mechanisms that read it."""

    model_config = ConfigDict(allow_inf_nan=False)
    format: Literal[1] = FORMAT  # type: ignore[assignment]
    epsilon: float = Field(default=0.0, ge=0)
    delta: float = Field(gt=0, lt=1)
    budget: float = Field(gt=0)
    unit: str | None  # the column that tells whose a row is; or else each row is a unit
    seed: int  # which, with a unit's content, decides its part
    noisy_count: int = Field(ge=1)  # of the units for training and judging
    judging_share: float = Field(ge=0, lt=1)
    mechanisms: dict[str, Mechanism]

    def save(self, folder: NodeFolder) -> None:
        write_atomically(folder.path / FILE, self.model_dump_json(indent=2) + "\n", durable=True)

    def __str__(self) -> str:
        return f"ε = {self.epsilon:.4g} of {self.budget:g} at δ = {self.delta:.2g}"


def read_spending(folder: NodeFolder) -> Spending | None:
    """None if the node has no ledger. A damaged one is refused, as nothing can stand in for it."""
    try:
        return Spending.model_validate_json((folder.path / FILE).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise InputError(f"{folder.path / FILE} is damaged; restore it") from None


def check_ledger(config: Config, folder: NodeFolder) -> None:
    """A node that began under a budget may only go on under the same, or its ledger would lie."""
    if not (spent := read_spending(folder)):
        return
    kept = spent.budget, spent.delta, spent.unit, spent.seed
    given = config.epsilon, config.delta or spent.delta, config.privacy_unit, config.seed
    if kept != given or not config.resume:
        unit = f" --privacy-unit {spent.unit}" if spent.unit else ""
        raise InputError(
            f"{folder.path} has spent of --epsilon {spent.budget:g}{unit} under --seed "
            f"{spent.seed}; --resume with those, or choose another --out, which is a further budget"
        )


def spending_of(folder: NodeFolder) -> Spending | None:
    """For showing."""
    try:
        return read_spending(folder)
    except InputError:
        return None


def describe(out: Path) -> str | None:
    """The greatest spending of the nodes here."""
    folders = NodeFolder.all_in(out)
    if not (spent := {each.rank: found for each in folders if (found := spending_of(each))}):
        return None
    most = max(spent.values(), key=lambda each: each.epsilon)
    where = "" if len(spent) == len(folders) else f", at node {', '.join(map(str, spent))} only"
    return f"Privacy: {most}, for each {most.unit or 'row'}{where}. Stored figures carry noise."
