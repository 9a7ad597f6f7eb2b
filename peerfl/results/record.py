"""The record of a round: one line of a node's rounds.jsonl, and a plain dict in memory."""

from pathlib import Path
from typing import Annotated, Any, NotRequired, cast

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from pydantic_core import from_json
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from peerfl.config import MAX_NODES
from peerfl.config.migrations import FORMAT, check_format
from peerfl.errors import InputError

# A folder may come from another site, so nothing is coerced. Unknown fields are ignored.
STRICT = ConfigDict(strict=True, allow_inf_nan=False)
SCORES = ("accuracy", "loss", "attack_success_rate")
Rank = Annotated[int, Field(ge=0, lt=MAX_NODES)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
POSITION_SIZE = 128  # numbers, which give a distance to within about 6%
FARTHEST = 1000.0  # in travels; JSON has no infinity

# What a record says of one neighbour. The keyword `class` rules out the class syntax.
Entry = TypedDict(
    "Entry",
    {
        "verdict": str,  # accepted, rejected or absent
        "reason": object,  # text, unless a user's rule gave something else
        "distance": float | None,
        "threshold": float | None,
        "bytes_sent": NotRequired[int],
        "bytes_received": NotRequired[int],
        "trust": NotRequired[float | None],
        "suspicion": NotRequired[float | None],
        "class": NotRequired[int],
    },
)


class Holder(TypedDict):
    """What a neighbour said that it holds at the end."""

    rank: Rank
    digest: Digest
    apart: float  # from our model, as a fraction of our travel


class Agreement(TypedDict):
    """The comparison that follows the last round's mix."""

    digest: Digest
    neighbours: list[Holder]
    # A short sketch of the model, less that of the initial weights.
    position: Annotated[list[float], Field(min_length=POSITION_SIZE, max_length=POSITION_SIZE)]
    candidate: NotRequired[Rank]  # whose model it chose under `--settle auto`
    refused: NotRequired[str]  # why it then kept its own


class Certificate(TypedDict):
    rank: Rank
    fingerprint: Digest


class Sent(TypedDict):
    """Weights that left for a neighbour."""

    to: Rank
    step: str
    digest: Digest  # of the bytes as they were sent
    whole: bool  # whether the link carried all of them


class Countersignature(TypedDict):
    """A site's signed statement of the model that it ended with, and of its chain until then."""

    rank: Rank
    name: str
    certificate: str  # PEM
    model: Digest
    previous: Digest
    signed: Annotated[str, Field(pattern="^[0-9a-f]{128}$")]


class Evidence(TypedDict):
    """What a member notes of an exchange, for an audit."""

    certificates: list[Certificate]  # of the round's neighbours
    sent: list[Sent]
    kept: Digest  # of the shared weights after the mix, as one float32 vector
    signatures: NotRequired[list[Countersignature]]  # in the last round


class ChainLink(TypedDict):
    run: Digest
    time: str
    previous: Digest


def relative(distance: float, travel: float) -> float:
    """A distance as a fraction of a travel, finite whatever they are."""
    if distance < FARTHEST * travel:
        return distance / travel
    return FARTHEST if distance else 0.0


@with_config(STRICT)
class Record(TypedDict):
    format: int
    round: int
    accuracy: float | None
    loss: float | None
    attack_success_rate: float | None
    metrics: NotRequired[dict[str, float | None]]
    measured_before_mixing: NotRequired[bool]
    skipped: bool
    diverged: bool
    bytes_sent: int
    bytes_received: int
    bytes_full: int
    seconds: dict[str, float]  # by phase
    mixed: list[Rank]
    caught_up_from: NotRequired[list[Rank]]
    agreement: NotRequired[Agreement]
    neighbours: dict[str, Entry]  # by rank, which JSON makes a string
    audit: NotRequired[Evidence]
    chain: NotRequired[ChainLink]


_RECORD = TypeAdapter(Record)


def make_record(round: int, **facts: Any) -> Record:
    """A record with these facts, in which what was not measured is null."""
    blank: dict[str, Any] = {
        "format": FORMAT,
        "round": round,
        **dict.fromkeys(SCORES),
        "skipped": False,
        "diverged": False,
        "bytes_sent": 0,
        "bytes_received": 0,
        "bytes_full": 0,
        "seconds": {},
        "mixed": [],
        "neighbours": {},
    }
    return cast(Record, blank | facts)


def parse_record(line: bytes, round: int, file: Path) -> Record:
    """The record of `round`, from its line of `file`. Refuses anything else."""
    try:
        record = from_json(line)
        check_format(file, {"format": record["format"]})
        _RECORD.validate_python(record)
        if not all(0 <= int(j) < MAX_NODES for j in record["neighbours"]):
            raise ValueError
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file}:{round + 1}: not a record of a round") from None
    if record["round"] != round:
        raise InputError(
            f"{file}:{round + 1} is damaged: it holds round {record['round']}, "
            f"where round {round} belongs"
        )
    return record


def scores(record: Record) -> dict[str, float | None]:
    return {name: cast(float | None, record.get(name)) for name in SCORES}


def entries(record: Record) -> dict[int, Entry]:
    """Its neighbours' entries, by rank."""
    return {int(j): entry for j, entry in record["neighbours"].items()}
