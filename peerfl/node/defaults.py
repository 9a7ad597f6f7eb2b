"""Gives a user's own model the training defaults of `hf://`, if it tunes pretrained weights."""

from typing import Any

from torch import nn

from peerfl.config import Config
from peerfl.config.jobs import HUB, job_defaults
from peerfl.jobs import make_job
from peerfl.learning.pretrained import pretrained_parameters

TRAINING = ("optimizer", "lr", "weight_decay", "batch_size")


def with_model_defaults(config: Config) -> Config:
    """The run stores the result with its other settings."""
    if not config.awaits_model_defaults:
        return config
    defaults = model_defaults(config)
    return config.replace(**{k: defaults[k] for k in defaults.keys() - config.model_fields_set})


def model_defaults(config: Config) -> dict[str, Any]:
    """Makes the model to see what it holds."""
    job = make_job(config.replace(device="cpu", backend="gloo"))
    return fine_tuning_defaults(config, job.model(config.rank or 0))


def fine_tuning_defaults(config: Config, module: nn.Module) -> dict[str, Any]:
    """Empty unless pretrained weights train, or adapters on them. A new head alone needs none."""
    adapted = any(hasattr(part, "peft_config") for part in module.modules())
    if not (adapted or any(each.requires_grad for each in pretrained_parameters(module))):
        return {}
    defaults = job_defaults(config.model_copy(update={"model": f"{HUB}own", "lora": adapted}))
    return {key: defaults[key] for key in TRAINING}
