"""The name of a pretrained model, and pinning it to one commit of the hub."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from peerfl.config.jobs import HUB
from peerfl.config.model import Config
from peerfl.errors import InputError
from peerfl.support.extras import require

log = logging.getLogger("peerfl")
COMMIT = re.compile(r"[0-9a-f]{40}")
FOLDER = "none"  # the revision of a model's folder, which may be a copy of any
MERGE_ADVICE = "train on from a whole model, such as `peerfl export --merge` writes"


class Source(NamedTuple):
    """A folder, or a repository of the hub with a branch, tag or commit."""

    name: str
    revision: str | None = None

    @staticmethod
    def of(text: str) -> "Source":
        """Of NAME, NAME@REVISION or, once a branch or tag is pinned, NAME@REVISION@COMMIT."""
        if _is_folder(text) or "@" not in text:
            return Source(text)
        return Source(text.partition("@")[0], text.rpartition("@")[2])

    @property
    def commit(self) -> str | None:
        return self.revision if COMMIT.fullmatch(self.revision or "") else None


def _is_folder(text: str) -> bool:
    return text.startswith(("/", ".", "~")) or os.path.isdir(text)


def require_model(text: str) -> None:
    require(f"--model {HUB}{text}", "hf", "transformers", "peft")
    if _is_folder(text) and not os.path.isdir(text):
        raise InputError(f"cannot load {HUB}{text}: there is no such folder")


def pinned(config: Config) -> Config:
    """With the commit that a hub model's name stands for now. The run stores it with the rest."""
    text = config.pretrained
    if not text or _is_folder(text) or Source.of(text).commit:
        return config
    require_model(text)
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, revision = Source.of(text)
    try:
        # If a run has begun without a commit, it loaded the one that is in the cache.
        file = config.resume and try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(file, str):
            file = hf_hub_download(name, "config.json", revision=revision)
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{HUB}{text} has no config.json; {MERGE_ADVICE}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {HUB}{text}: {' '.join(str(error).split())}") from None
    commit = Path(file).parent.name
    if config.resume:
        log.warning(f"this run did not store the commit of {HUB}{text}; taking {commit}")
    return config.replace(model=f"{config.model}@{commit}")


def as_resumed(stored: Config, config: Config) -> tuple[Config, Config]:
    """Both with the pinned name, if they name one model and only one of them has its commit."""
    if not (stored.pretrained and config.pretrained):
        return stored, config
    before, now = Source.of(stored.pretrained), Source.of(config.pretrained)
    if before.name != now.name:
        return stored, config
    if before.commit and (before == now or f"{stored.model}".startswith(f"{config.model}@")):
        return stored, config.replace(model=stored.model)
    return (stored if before.revision else stored.replace(model=config.model)), config
