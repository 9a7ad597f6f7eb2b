"""The settings of simulated backdoors and of `--anti-backdoor`, checked without torch."""

import re

from peerfl.config.datasets import DATASETS, DatasetSpec
from peerfl.config.options import Options
from peerfl.errors import unknown

BACKDOORS = ("backdoor", "neurotoxin", "adaptive-backdoor")
# How far down and to the right, as shares of the room that the patch leaves.
PLACES = {
    "top-left": (0, 0),
    "top-right": (0, 1),
    "centre": (0.5, 0.5),
    "bottom-left": (1, 0),
    "bottom-right": (1, 1),
}


def known_place(value: object) -> str:
    """A place's name, or the patch's first row and column as `ROW,COLUMN`."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    place = text.lower().replace(" ", "").replace("center", "centre")
    if place not in PLACES and not re.fullmatch(r"[0-9]{1,6},[0-9]{1,6}", place):
        raise ValueError(unknown("place", text, [*PLACES, "ROW,COLUMN"]))
    return place


def patch_corner(spec: DatasetSpec, place: str | None) -> tuple[int, int]:
    """The patch's first row and column."""
    if place and place not in PLACES:
        row, column = place.split(",")
        return int(row), int(column)
    (down, right), (height, width) = PLACES[place or "bottom-right"], spec.shape[-2:]
    return int(down * (height - spec.patch_side)), int(right * (width - spec.patch_side))


def trigger_conflicts(config: Options) -> dict[str, bool]:
    if config.attack not in BACKDOORS:
        return {}
    if config.dataset not in DATASETS:
        return {
            f"--attack {config.attack} has triggers for the built-in datasets only; for your own, "
            "subclass peerfl.Backdoor and write its trigger": True
        }
    return built_in_conflicts(config)


def built_in_conflicts(config: Options) -> dict[str, bool]:
    """Of the built-in triggers with a built-in dataset."""
    spec, place, target = DATASETS[config.dataset], config.trigger_place, config.backdoor_target
    has_patch = not spec.is_text and config.trigger != "blend"
    return {
        f"--trigger blend needs images, and {config.dataset} is text": (
            spec.is_text and config.trigger == "blend"
        ),
        "--trigger-place places a patch, which neither blend nor text has": (
            place is not None and not has_patch
        ),
        f"--trigger-place {place} puts the patch outside the image": has_patch
        and max(patch_corner(spec, place)) + spec.patch_side > min(spec.shape[-2:]),
        f"--backdoor-target {target} is not among the classes 0 to {spec.classes - 1}": (
            (target or 0) >= spec.classes
        ),
    }
