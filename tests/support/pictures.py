"""Tiny vision checkpoints with random weights, and pictures whose colour gives their class."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import SMALL

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SIDE = 16
SIZES = {
    "vit": SMALL | {"intermediate_size": 32, "image_size": SIDE, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


def vision_checkpoint(folder, family="vit", **processing):
    """With a head for other classes. Returns the value for `--model`."""
    config = transformers.AutoConfig.for_model(family, **SIZES[family], num_labels=5)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.train()(torch.randn(8, 3, SIDE, SIDE))  # which gives BatchNorm statistics of its own
    model.save_pretrained(folder)
    size = {"height": SIDE, "width": SIDE}
    transformers.ViTImageProcessorPil(size=size, **processing).save_pretrained(folder)
    return f"hf://{folder}"


def write_pictures(folder, count=8, classes=tuple(COLOURS), seed=0):
    """So many of each class, in various sizes."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            noise = rng.integers(-40, 40, (*rng.integers(10, 30, 2), 3))
            pixels = (noise + COLOURS[name.lower()]).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"patient-{number}.png")
    return folder
