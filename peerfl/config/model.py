"""One validated, frozen object for all settings."""

import math
import secrets
from collections.abc import Collection
from typing import Any, Self

from pydantic import ConfigDict, PrivateAttr, ValidationInfo, field_validator, model_validator

from peerfl.config import scopes, settling
from peerfl.config.conflicts import first_conflict
from peerfl.config.datasets import DATASETS
from peerfl.config.jobs import (
    HUB,
    JobOptions,
    form_of,
    job_defaults,
    not_a_file,
    rule_defaults,
)
from peerfl.config.names import ATTACKS, LOSSES, MODELS, OPTIMIZERS, RULES
from peerfl.config.options import in_scope
from peerfl.config.privacy import privacy_defaults
from peerfl.config.reading import join_names
from peerfl.config.triggers import known_place
from peerfl.errors import unknown
from peerfl.support.plugins import is_reference
from peerfl.support.randomness import generator

# Settings that take a built-in name, or a reference to the user's code.
NAMED: dict[str, Collection[str]] = {
    "dataset": DATASETS,
    "model": MODELS,
    "optimizer": OPTIMIZERS,
    "loss": LOSSES,
    "rule": RULES,
    "attack": ("none", *ATTACKS),
}
CODE = in_scope(scopes.CODE)
BUILT_IN_BATCH = 128  # samples, known to fit in memory with each built-in model


def share_of(share: float, count: int) -> int:
    """⌊share × count⌋, where 0.29 × 100 is 29 despite binary rounding."""
    return math.floor(share * count + 1e-9)


class Config(JobOptions):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    _secret: int | None = PrivateAttr(None)  # no field, so that it is never stored or shown

    @field_validator(
        *("init", "schedule", "radius", "weigh", "verify", "fallback", "wire_dtype"),
        *("trigger", "device", "backend", "precision"),
        mode="before",
    )
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator(*NAMED)
    @classmethod
    def _known_or_reference(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            return None
        form = form_of(value) if info.field_name == "dataset" else None
        if is_reference(value) or (form and value.lower() not in DATASETS):
            return value
        if value.endswith(".py"):
            raise ValueError(f"name what to take from the file, as in {value}:name")
        field = str(info.field_name)
        if field == "dataset" and "." in value:
            raise ValueError(not_a_file(value))
        if field == "model" and "/" in value:
            raise ValueError(f"write {HUB}{value} for a Hugging Face model")
        if value.lower() not in NAMED[field]:
            raise ValueError(unknown(field, value, NAMED[field]))
        return value.lower()

    @field_validator("collate", "metrics")
    @classmethod
    def _reference(cls, value: str | None) -> str | None:
        if value is not None and not is_reference(value):
            raise ValueError(f"expected FILE.py:NAME or MODULE:NAME, not {value!r}")
        return value

    @field_validator("personal", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("classes", mode="before")
    @classmethod
    def _list_of_names(cls, value: Any) -> Any:
        return join_names(value)

    @field_validator("trigger_place", mode="before")
    @classmethod
    def _known_place(cls, value: Any) -> str | None:
        return None if value is None else known_place(value)

    @field_validator("settle", mode="before")
    @classmethod
    def _number_or_auto(cls, value: Any) -> int | str:
        return settling.parse(value)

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
    def _defaults_of_the_job(self) -> Self:
        # They stay unset, so that a Config made from this one's options gets its own.
        if self.model is None and str(self.form.model).startswith(HUB):  # to be pinned as if given
            self.__dict__["model"] = self.form.model
        self._fill(job_defaults(self))
        self._fill(rule_defaults(self, is_tuned=bool(self.model_fields_set & {"lr", "optimizer"})))
        self._fill(privacy_defaults(self))
        return self

    def _fill(self, defaults: dict[str, Any]) -> None:
        self.__dict__.update({k: defaults[k] for k in defaults.keys() - self.model_fields_set})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if conflict := first_conflict(self):
            raise ValueError(conflict)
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
    def is_deployed(self) -> bool:
        """Whether this is one site's node, and no part of a simulation or of `peerfl run`."""
        return self._secret is not None

    @property
    def private_seed(self) -> int:
        """The seed of the draws that a neighbour must not foresee. All sites know `seed`."""
        return self.seed if self._secret is None else self._secret

    @property
    def expects_real_attackers(self) -> bool:
        """Whether a site has given a share of attackers, which must then hold in every round."""
        return self.is_deployed and bool(self.assumed_byzantine)

    def attackers_among(self, degree: int) -> int:
        """f, the number of attackers that a rule assumes among so many neighbours."""
        return max(share_of(self.assumed_share, degree), int(self.expects_real_attackers))

    @property
    def rule_option(self) -> str:
        """The rule, as a message names it."""
        given = "rule" in self.model_fields_set
        return f"--rule {self.rule}" if given else f"the default --rule, {self.rule},"

    @property
    def model_name(self) -> str:
        return self.model or self.form.model or DATASETS[self.dataset].model

    @property
    def has_built_in_model(self) -> bool:
        """For choosing defaults. A file's `mlp` is another model."""
        return not self.form.is_path and self.model_name in MODELS

    @property
    def own_code(self) -> dict[str, str]:
        """The settings that refer to the user's code."""
        named = {key: getattr(self, key) or "" for key in CODE}
        if self.form.is_path:
            del named["dataset"]
        return {
            key: name
            for key, name in named.items()
            if is_reference(name) and not name.startswith(HUB)
        }

    @property
    def awaits_model_defaults(self) -> bool:
        """Whether the learning rate depends on what the user's own model turns out to hold."""
        return "model" in self.own_code and not ("lr" in self.model_fields_set or self.epsilon)

    @property
    def budget(self) -> float | None:
        """--pull-budget, or what --compress recommends. Peerguard judges shares, so needs more."""
        recommended = 2.0 if self.rule == "peerguard" else 1.0
        return self.pull_budget or (recommended if self.compress else None)

    @property
    def bits(self) -> int | None:
        """--wire-bits, or what --compress recommends."""
        return self.wire_bits or (2 if self.compress else None)

    @property
    def decay_rounds(self) -> int:
        """The horizon T, over which the radius and the schedule decay."""
        return self.horizon or self.rounds

    @property
    def settling_rounds(self) -> int:
        if self.settle != "auto":
            return self.settle
        rounds = settling.rounds(self.rule, self.topology, self.nodes, bool(self.budget))
        return rounds if self.mixes else 0

    @property
    def total_rounds(self) -> int:
        return self.rounds + self.settling_rounds

    @property
    def adopts_one_model(self) -> bool:
        return self.settle == "auto" and self.mixes

    @property
    def compares_models(self) -> bool:
        """Whether neighbours tell each other what they hold after the last round."""
        return (self.settle != 0 or self.rule == "peerguard") and self.mixes

    @property
    def mixes(self) -> bool:
        """A lone member may yet be joined."""
        return self.rule != "local" and (self.nodes > 1 or bool(self.members))

    def evaluates_after(self, done: int) -> bool:
        return done % self.eval_every == 0 or done in (self.rounds, self.total_rounds)

    @property
    def reads_cells_alone(self) -> bool:
        return bool(self.epsilon)

    def extends(self, other: "Config") -> bool:
        """Whether these settings train for longer, or else settle further."""
        ours, theirs = ((c.rounds, c.settling_rounds, c.adopts_one_model) for c in (self, other))
        return ours > theirs

    @property
    def step_size(self) -> int:
        """The samples in one step of the optimizer."""
        return self.batch_size * self.gradient_accumulation

    @property
    def counts_epochs(self) -> bool:
        return not (self.local_steps or self.round_seconds)

    @property
    def radius_kind(self) -> str:
        if self.radius != "auto":
            return self.radius
        return "norm" if self.has_built_in_model or self.init == "independent" else "travel"

    @property
    def eval_batch(self) -> int:
        """--eval-batch-size, or by default as many samples as are known to fit in memory."""
        fitting = max(self.batch_size, BUILT_IN_BATCH if self.has_built_in_model else 1)
        return self.eval_batch_size or fitting

    def resolved(self) -> Self:
        """With the dataset's own model and partition spelt out."""
        if self.dataset not in DATASETS:
            return self.replace(model=self.model_name)
        natural = "natural" if DATASETS[self.dataset].has_users else "iid"
        return self.replace(model=self.model_name, partition=self.partition or natural)

    def radius_factor(self, round: int) -> float:
        """γ·exp(−κt/T), which keeps its last value past the horizon T."""
        horizon = self.decay_rounds
        return self.gamma * math.exp(-self.kappa * min(round, horizon - 1) / horizon)

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes, validated like a new one."""
        given = {key: getattr(self, key) for key in self.model_fields_set}
        copy = self.model_validate(given | changes)
        copy._secret = self._secret
        return copy

    def deployed(self) -> Self:
        """A copy for one site's node, with a `private_seed` from the system's entropy."""
        copy = self.model_copy()
        copy._secret = secrets.randbits(128)
        return copy
