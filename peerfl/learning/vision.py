"""Hugging Face image classifiers, and their image processors."""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from peerfl.config.jobs import HUB, IMAGE_MODEL
from peerfl.errors import InputError
from peerfl.learning.checkpoints import hugging_face, load, load_settings
from peerfl.learning.pretrained import load_with_head, with_adapters

PROBE_SIZES = ((64, 48), (48, 80))  # of two pictures, which must fit into one batch


class FrozenBatchNorm(nn.Module):
    """BatchNorm that keeps its checkpoint's statistics. Its scale and shift may still train.

    A batch's statistics would differ with each site's classes, so a neighbour's weights would not
    fit ours. They would also be lost from an adapter, and reveal pictures under `--epsilon`.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = layer.weight, layer.bias, layer.eps
        for name, buffer in layer.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, inputs: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return batch_norm(inputs, mean, variance, self.weight, self.bias, eps=self.eps)


def load_image_classifier(
    name: str, classes: Sequence[str], lora: int | None = None, stored: Collection[str] = ()
) -> Any:
    """`stored` are the names of the tensors that the run has saved, if it has begun."""
    settings, processor = _settings(name), load_processor(name)
    with hugging_face(name) as transformers:
        kind = transformers.AutoModelForImageClassification
        model, new = load_with_head(kind, name, settings, classes, stored=stored)
        _freeze_statistics(model)
        probe = dict(processor(_probes(), return_tensors="pt"))
        if lora:
            return with_adapters(model, name, lora, new, None, probe)
        with torch.no_grad():
            model(**probe)  # which fails if the model and its processor disagree
        return model


def load_exported(folder: str) -> tuple[Any, Any]:
    """The image processor and the classifier, with any adapters."""
    with hugging_face(folder) as transformers:
        model = load(transformers.AutoModelForImageClassification, folder, use_safetensors=True)
        return load(transformers.AutoImageProcessor, folder, backend="pil"), model.eval()


def load_processor(name: str) -> Any:
    """In its PIL form, so that sites agree whether or not they have torchvision."""
    _settings(name)
    with hugging_face(name) as transformers:
        return load(transformers.AutoImageProcessor, name, backend="pil")


def processor_digest(name: str) -> str:
    """Of the settings that shape a picture, since the rest differ by library version."""
    settings = load_processor(name).to_dict()
    steps = sorted(each for each in settings if each.startswith("do_") and settings[each])
    numbers = ("size", "crop_size", "crop_pct", "resample", "image_mean", "image_std")
    content = [steps, [settings.get(each) for each in (*numbers, "rescale_factor")]]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _settings(name: str) -> Any:
    settings = load_settings(name)
    with hugging_face(name) as transformers:
        if settings.model_type == "timm_wrapper":
            reason = "is a timm model, which needs torchvision"
        elif type(settings) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            reason = f"is a {settings.model_type} model, which does not classify pictures"
        else:
            return settings
    raise InputError(f"{HUB}{name} {reason}; use one such as {IMAGE_MODEL}")


def _probes() -> list[Image.Image]:
    return [Image.new("RGB", size) for size in PROBE_SIZES]


def _freeze_statistics(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.track_running_stats:
            model.set_submodule(name, FrozenBatchNorm(layer))
