"""Reads what earlier releases stored with the meaning that it had then."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerfl.config.model import Config
from peerfl.errors import InputError

FORMAT = 1
# What a setting means where a stored file lacks it; None if it is not listed. Never change a value
# here. List a new setting with the value that does what peerfl did without it.
FORMAT_1_DEFAULTS: Mapping[str, Any] = {
    "nodes": 8,
    "rounds": 10,
    "settle": 0,
    "seed": 0,
    "topology": "full",
    "dataset": "demo",
    "stratify": False,
    "ignore": (),
    "init": "shared",
    "local_epochs": 1,
    "batch_size": 32,
    "gradient_accumulation": 1,
    "gradient_checkpointing": False,
    "precision": "fp32",
    "optimizer": "sgd",
    "lr": 0.03,
    "momentum": 0.9,
    "weight_decay": 0.0005,
    "keep_optimizer": False,
    "schedule": "constant",
    "warmup": 0.0,
    "logit_adjustment": False,
    "personal": (),
    "loss": "auto",
    "eval_every": 1,
    "device": "cpu",
    "processes": 1,
    "shard": False,
    "rule": "sketchguard",
    "radius": "auto",
    "weigh": "equal",
    "gamma": 2.0,
    "kappa": 1.0,
    "alpha": 0.5,
    "outer_momentum": 0.0,
    "sketch_size": 1000,
    "hash_seed": 42,
    "verify": "full",
    "fallback": "keep",
    "anti_backdoor": False,
    "nnm": False,
    "compress": False,
    "wire_dtype": "float32",
    "reciprocal": False,
    "attack": "none",
    "byzantine": 0.0,
    "trigger": "patch",
    "omniscient": False,
    "backend": "gloo",
    "timeout": 30.0,
    "max_wait": 600.0,
    "restarts": 0,
    "insecure": False,
    "min_rate": 50.0,
    "resume": False,
    "checkpoint_every": 1,
    "tensorboard": False,
}
# Those that now follow from the job and its rule.
FORMAT_1_OF_JOBS = {
    key: FORMAT_1_DEFAULTS[key]
    for key in ("rule", "settle", "outer_momentum", "logit_adjustment", "stratify")
}


def check_format(file: Path, values: dict[str, Any]) -> None:
    if (version := values.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise InputError(f"{file} has format {version}, but this peerfl reads format {FORMAT}")


def fill_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings with all that they lack, so that none takes today's default."""
    lacking = Config.model_fields.keys() - stored.keys()
    return {**stored, **{key: FORMAT_1_DEFAULTS.get(key) for key in lacking}}


def changed_settings(config: Config) -> dict[str, Any]:
    """The fewest JSON values from which `fill_in` restores these settings."""
    changed = {key for key, value in config if value != FORMAT_1_DEFAULTS.get(key)}
    return config.model_dump(mode="json", include=changed)


def with_old_radius(config: Config) -> Config:
    """The settings of a run from before `--radius`, when every model had the paper's."""
    return config if config.radius_kind == "norm" else config.replace(radius="norm")


def keeps_emnist_classes(stored: Config) -> bool:
    """Whether a run began with `emnist`'s 62 outputs, whichever split its folder holds."""
    return stored.dataset == "emnist"
