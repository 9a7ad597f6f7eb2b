"""One validated, frozen object for all settings. Each field is a flag and a YAML key."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from peerfl.attacks import ATTACKS
from peerfl.data import DATASETS
from peerfl.defense import RULES
from peerfl.errors import unknown
from peerfl.learning import LOSSES, MODELS, OPTIMIZERS
from peerfl.plugins import is_reference
from peerfl.randomness import generator

MAX_NODES = 4096

# Settings that take a built-in name, or a reference to the user's code.
NAMED: dict[str, Collection[str]] = {
    "dataset": DATASETS,
    "model": MODELS,
    "optimizer": OPTIMIZERS,
    "loss": LOSSES,
    "rule": RULES,
    "attack": ("none", *ATTACKS),
}


def option(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


def share_of(share: float, count: int) -> int:
    """⌊share × count⌋, where 0.29 × 100 is 29 despite binary rounding."""
    return math.floor(share * count + 1e-9)


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    nodes: int = option(8, "Number of nodes.", ge=1, le=MAX_NODES)
    rounds: int = option(10, "Rounds of training and exchange.", ge=1, le=10**9)
    seed: int = option(0, "Source of all randomness.", ge=0)
    topology: str = option("full", "full, ring, er:P, regular:K, or a graph file.")

    dataset: str = option("demo", "The data.")
    data_dir: Path | None = option(None, "Folder with the dataset's raw files.")
    partition: str | None = option(None, "natural (where the data has users), iid, dirichlet:B.")
    max_samples: int | None = option(None, "Most training samples that a node holds.", ge=1)
    model: str | None = option(None, "The model; by default the dataset's own.")
    init: Literal["shared", "independent"] = option("shared", "Whether nodes start alike.")
    local_epochs: int = option(1, "Passes over a node's data in a round.", ge=1)
    batch_size: int = option(32, "Samples in a step.", ge=1)
    optimizer: str = option("sgd", "Made anew each round.")
    lr: float = option(0.03, "Learning rate.", gt=0)
    momentum: float = option(0.9, "Momentum of sgd.", ge=0, lt=1)
    weight_decay: float = option(5e-4, "Weight decay.", ge=0)
    loss: str = option("auto", "auto is cross-entropy for integer targets, else mse.")
    eval_every: int = option(1, "Rounds between evaluations; the last always counts.", ge=1)

    rule: str = option("sketchguard", "The defence.")
    gamma: float = option(2.0, "Radius of acceptance, in norms of our own model.", gt=0)
    kappa: float = option(1.0, "How fast the radius shrinks.", ge=0)
    alpha: float = option(0.5, "Weight of our own model in the mix.", ge=0, le=1)
    sketch_size: int = option(1000, "Numbers in a sketch, k.", ge=1, le=10**7)
    hash_seed: int = option(42, "Seed of the sketch's tables.", ge=0)
    verify: Literal["full", "sketch"] = option("full", "Check true distance, or only re-sketch.")
    fallback: Literal["keep", "nearest"] = option("keep", "What to do when nobody passes.")
    assumed_byzantine: float | None = option(
        None, "Share of attackers that krum and the like expect; --byzantine if unset.", ge=0, lt=1
    )
    max_pulls: int | None = option(None, "Most models that a node pulls in a round.", ge=1)
    wire_dtype: Literal["float32", "float16"] = option("float32", "Precision of sent models.")
    reciprocal: bool = option(False, "Serve only neighbours that passed our own screen.")

    attack: str = option("none", "What the attackers do.")
    byzantine: float = option(0.0, "Attackers' share, rounded down to whole nodes.", ge=0, lt=1)
    attack_scale: float | None = option(None, "Strength; each attack has its own default.", gt=0)
    omniscient: bool = option(False, "Show attackers this round's honest models (simulate only).")

    out: Path | None = option(None, "Folder for the results; by default a new one under runs/.")
    resume: bool = option(False, "Continue the run in --out.")
    checkpoint_every: int = option(1, "Rounds between checkpoints; 0 for none.", ge=0)
    tensorboard: bool = option(False, "Also write metrics for TensorBoard.")
    threads: int | None = option(None, "Threads of a node; by default its share of cores.", ge=1)
    device: Literal["cpu", "cuda"] = option("cpu", "Where a node computes.")
    backend: Literal["gloo", "nccl"] = option("gloo", "What carries the tensors.")

    timeout: float = option(30.0, "Seconds to wait for a silent neighbour.", gt=0, le=10**6)
    max_wait: float = option(600.0, "Seconds to wait for a live, slow one.", gt=0, le=10**6)
    restarts: int = option(0, "Times that a dead node is restarted.", ge=0)
    peers: Path | None = option(None, "File with every node's host:port, in rank order.")
    rank: int | None = option(None, "Which line of --peers this node is, from 0.", ge=0)
    run_id: str | None = option(None, "A name that all nodes of the run share.", max_length=100)
    secret_file: Path | None = option(None, "File with the members' secret; or set PEERFL_SECRET.")
    insecure: bool = option(False, "Listen beyond loopback without a secret.")

    @field_validator("init", "verify", "fallback", "wire_dtype", "device", "backend", mode="before")
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator(*NAMED)
    @classmethod
    def _known_or_reference(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            return None
        if is_reference(value):
            return value
        if value.endswith(".py"):
            raise ValueError(f"name what to take from the file, as in {value}:name")
        field = str(info.field_name)
        if value.lower() not in NAMED[field]:
            raise ValueError(unknown(field, value, NAMED[field]))
        return value.lower()

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, value: str | None) -> str | None:
        if value is None:
            return None
        kind, _, beta = value.lower().partition(":")
        try:
            valid = 0 < float(beta) < math.inf and kind == "dirichlet"
        except ValueError:
            valid = value.lower() in ("iid", "natural")
        if not valid:
            raise ValueError(f"expected iid, natural or dirichlet:B with B above 0, not {value!r}")
        return value.lower()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        own_data = is_reference(self.dataset)
        conflicts = {
            f"--attack {self.attack} needs attackers, but --byzantine {self.byzantine:g} of "
            f"{self.nodes} nodes rounds down to none": self.attack != "none" and not self.attackers,
            f"--byzantine {self.byzantine:g} needs an --attack": (
                self.attack == "none" and self.byzantine > 0
            ),
            "--attack echo needs --omniscient, in a simulation": (
                self.attack == "echo" and not self.omniscient
            ),
            "--attack backdoor has triggers for the built-in datasets only": (
                self.attack == "backdoor" and own_data
            ),
            "your own --dataset needs a --model": own_data and self.model is None,
            "your own --dataset makes its own shards, so --partition does not apply": (
                own_data and self.partition is not None
            ),
            "--backend nccl needs --device cuda": self.backend == "nccl" and self.device != "cuda",
            "--backend nccl cannot restart a node or use --peers": (
                self.backend == "nccl" and (self.restarts > 0 or self.peers is not None)
            ),
            "--resume needs the --out of the run to continue": self.resume and self.out is None,
            "--peers and --rank go together": (self.peers is None) != (self.rank is None),
            f"--rank {self.rank} is not among {self.nodes} nodes": (self.rank or 0) >= self.nodes,
        }
        for message, holds in conflicts.items():
            if holds:
                raise ValueError(message)
        return self

    @property
    def attackers(self) -> frozenset[int]:
        """The Byzantine ranks. Only attacks, reports and the oracle may look."""
        count = share_of(self.byzantine, self.nodes)
        return frozenset(generator(self.seed, "attackers").permutation(self.nodes)[:count].tolist())

    @property
    def assumed_share(self) -> float:
        return self.byzantine if self.assumed_byzantine is None else self.assumed_byzantine

    @property
    def model_name(self) -> str:
        return self.model or DATASETS[self.dataset].model

    def resolved(self) -> Self:
        """With the dataset's own model and partition spelt out."""
        if is_reference(self.dataset):
            return self
        natural = "natural" if DATASETS[self.dataset].has_users else "iid"
        return self.replace(model=self.model_name, partition=self.partition or natural)

    def radius_factor(self, round: int) -> float:
        """γ·exp(−κt/T)."""
        return self.gamma * math.exp(-self.kappa * round / self.rounds)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
