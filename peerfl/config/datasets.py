"""The built-in datasets. This table imports no torch, so that settings are checked quickly."""

from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class DatasetSpec:
    shape: tuple[int, ...]  # of one input: (channels, height, width), or (tokens,)
    classes: int
    model: str
    has_users: bool = False
    equal_classes: bool = False  # over the whole dataset, to within a fifth
    backdoor_target: int = 0
    patch_side: int = 4  # of the backdoor's trigger
    # Of pixels in [0, 1]. Fixed rather than measured, so that hosts with different data agree.
    mean: float = 0.5
    std: float = 0.5

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 1


DATASETS = {
    "demo": DatasetSpec((1, 28, 28), 10, "tiny", equal_classes=True, mean=0.286, std=0.353),
    "mnist": DatasetSpec((1, 28, 28), 10, "tiny", equal_classes=True, mean=0.131, std=0.308),
    "fashion-mnist": DatasetSpec(
        (1, 28, 28), 10, "tiny", equal_classes=True, mean=0.286, std=0.353
    ),
    "emnist": DatasetSpec((1, 28, 28), 62, "baseline", mean=0.174, std=0.332),
    "femnist": DatasetSpec((1, 28, 28), 62, "baseline", has_users=True, mean=0.04, std=0.167),
    "celeba": DatasetSpec((3, 84, 84), 2, "celeba", has_users=True, patch_side=8),
    "sent140": DatasetSpec((25,), 2, "lstm", has_users=True, backdoor_target=1),
}
# `emnist` itself is the split byclass.
EMNIST_SPLITS = {"balanced": 47, "bymerge": 47, "digits": 10, "letters": 26, "mnist": 10}
DATASETS |= {
    f"emnist-{split}": replace(DATASETS["emnist"], classes=classes)
    for split, classes in EMNIST_SPLITS.items()
}
EMNIST_FOLDERS = (".", "raw", "gzip", "EMNIST/raw")  # NIST's archive unpacks into gzip/


def emnist_in(data_dir: Path) -> str:
    """The dataset that `emnist` means: a folder's only split, with that split's own classes."""
    paths = (path for each in EMNIST_FOLDERS for path in (data_dir / each).glob("emnist-*-ubyte*"))
    names = {"-".join(path.name.split("-")[:2]) for path in paths}
    return names.pop() if len(names) == 1 and names <= DATASETS.keys() else "emnist"
