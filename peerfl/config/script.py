"""The stored settings of a run whose model, data and training belong to the user's script."""

from pathlib import Path

from peerfl.config.model import Config
from peerfl.config.options import Data, Training, in_scope
from peerfl.config.reading import Reading
from peerfl.config.scopes import SCRIPT
from peerfl.errors import InputError

SOURCE, HF_SOURCE = "<script>:", "<hf script>:"  # the second for a model with `save_pretrained`
OWN = f"{SOURCE}own"
# The settings that do not apply to a `Peer`.
IGNORED = {*Data.model_fields, *Reading.model_fields, *Training.model_fields} - set(
    in_scope(SCRIPT)
)


def describe(config: Config, model: object) -> Config:
    """What the run folder of a `Peer` with these settings and this model says."""
    source = HF_SOURCE if hasattr(model, "save_pretrained") else SOURCE
    theirs = {"model": source + type(model).__name__, "dataset": OWN, "optimizer": OWN}
    return Config.model_validate(config.model_dump(exclude=IGNORED) | theirs)


def unknown_settings(config: Config) -> set[str]:
    """Those that only the script knows. Their defaults would be false of its run."""
    return IGNORED - {"model", "dataset", "optimizer"} if config.dataset == OWN else set()


def check_runnable(config: Config) -> None:
    if config.dataset == OWN:
        raise InputError(
            "this run was made by a Peer or PeerCallback, in a script that holds its model and "
            "data; only that script can resume or repeat it"
        )


def check_exportable(config: Config, run: Path) -> None:
    """A state dict alone is no use to transformers or peft, and holds an adapter's whole base."""
    if config.model_name.startswith(HF_SOURCE):
        raise InputError(
            f"the run in {run} was made by a Peer or PeerCallback, and only its script can rebuild "
            f"the {config.model_name.removeprefix(HF_SOURCE)}; save it there, with "
            "model.save_pretrained() or trainer.save_model(). A node's model.safetensors loads "
            "into it with load_state_dict()"
        )
