"""The built-in datasets. This table imports no torch, so that settings are checked quickly."""

from dataclasses import dataclass

VOCABULARY = 10_000
PADDING = 0


@dataclass(frozen=True)
class DatasetSpec:
    shape: tuple[int, ...]  # of one input: (channels, height, width), or (tokens,)
    classes: int
    model: str
    has_users: bool = False
    backdoor_target: int = 0

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 1


DATASETS = {
    "demo": DatasetSpec((1, 28, 28), 10, "tiny"),
    "mnist": DatasetSpec((1, 28, 28), 10, "tiny"),
    "fashion-mnist": DatasetSpec((1, 28, 28), 10, "tiny"),
    "emnist": DatasetSpec((1, 28, 28), 62, "baseline"),
    "femnist": DatasetSpec((1, 28, 28), 62, "baseline", has_users=True),
    "celeba": DatasetSpec((3, 84, 84), 2, "celeba", has_users=True),
    "sent140": DatasetSpec((25,), 2, "lstm", has_users=True, backdoor_target=1),
}
