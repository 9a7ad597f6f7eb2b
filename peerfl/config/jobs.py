"""The forms that `--dataset` may take, each with its job, its defaults and its conflicts."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peerfl.config.datasets import DATASETS
from peerfl.config.options import Options
from peerfl.config.reading import Reading, split_names
from peerfl.errors import InputError
from peerfl.support.plugins import is_reference

TEXT_KINDS = (".csv", ".tsv", ".json", ".jsonl", ".txt")  # which may be gzipped
FILE_KINDS = (*TEXT_KINDS, ".parquet", ".xlsx")
HUB = "hf://"
IMAGE_MODEL = f"{HUB}microsoft/resnet-18"  # Apache-2.0, and small enough to train on a CPU
RANK = "{rank}"
SCHEMA_FILE = "schema.json"
MOMENTUM_ROUNDS = 30  # over a longer horizon it stays high, and nodes swing apart


def kind_of(name: str) -> str | None:
    """One of `FILE_KINDS`, if the name is that of such a file."""
    plain = name.lower().removesuffix(".gz")
    kinds = FILE_KINDS if plain == name.lower() else TEXT_KINDS
    return next(filter(plain.endswith, kinds), None)


def not_a_file(name: str) -> str:
    return f"{name} is not a {', '.join(FILE_KINDS)} file; save it as one"


def for_rank(path: str | Path, rank: int) -> Path:
    return Path(str(path).replace(RANK, str(rank)))


def _names_a_folder(name: str) -> bool:
    """A bare word that is no folder is a misspelt dataset. A stored path may be gone."""
    is_path = "/" in name or RANK in name
    return os.path.isdir(name) or (is_path and not os.path.isfile(for_rank(name, 0)))


class JobOptions(Options):
    """The settings, and what they say of the model and the data."""

    @property
    def pretrained(self) -> str | None:
        """The name or folder of a Hugging Face model."""
        return self.model.removeprefix(HUB) if self.model and self.model.startswith(HUB) else None

    @property
    def form(self) -> "DataForm":
        form = form_of(self.dataset)
        assert form, "--dataset has been validated"
        return form

    @property
    def reads_files(self) -> bool:
        return self.form is FILES

    @property
    def file_per_node(self) -> bool:
        return self.form.is_path and (RANK in self.dataset or self.members is not None)

    @property
    def class_names(self) -> tuple[str, ...]:
        return split_names(self.classes)


Conflicts = dict[str, bool]  # each refusal, and whether it applies


@dataclass(frozen=True)
class DataForm:
    """One form of `--dataset`. It names its `Job` classes, since they import torch."""

    matches: Callable[[str], bool]  # also asked of a stored run, whose data may be gone
    job: str  # MODULE:CLASS
    pretrained_job: str | None = None  # with a Hugging Face model, which is otherwise refused
    model: str | None = None  # the default
    is_path: bool = True
    takes: Collection[str] = ()  # of the options in `DATA_OPTIONS`
    defaults: Mapping[str, Any] = field(default_factory=dict)  # in place of the options' own
    sgd_defaults: Mapping[str, Any] = field(default_factory=dict)  # over those, if sgd is asked for
    conflicts: Callable[[JobOptions], Conflicts] = lambda config: {}


# The options that only some forms take, and what each needs.
DATA_OPTIONS = {
    **dict.fromkeys(("test_data", "classes", "stratify"), "a --dataset FILE or FOLDER"),
    **dict.fromkeys(("schema", "target", "text", "max_length"), "a --dataset FILE"),
    **dict.fromkeys(("privacy_unit", *Reading.model_fields), "a --dataset FILE"),
    "collate": "a --dataset of your own",
}


def _file_conflicts(config: JobOptions) -> Conflicts:
    hub, model = config.pretrained is not None, config.model or "mlp"
    labelled = bool(config.target or config.schema)
    return {
        f"a .txt file is for a language model: --model {HUB}NAME, without --target": (
            kind_of(config.dataset) == ".txt" and (not hub or config.target is not None)
        ),
        "a table needs --target, the column to predict": not hub and not labelled,
        "--classes needs --target, the column that holds them": (
            config.classes is not None and not labelled
        ),
        f"--model {model} cannot read a table; mlp or a model of your own can": (
            not is_reference(model) and model != "mlp"
        ),
        **_path_conflicts(config, "file"),
    }


def _image_conflicts(config: JobOptions) -> Conflicts:
    return {
        f"a folder of pictures needs --model {HUB}NAME, with its image processor; a model of your "
        "own needs a --dataset of your own": config.pretrained is None,
        **_path_conflicts(config, "folder"),
    }


def _path_conflicts(config: JobOptions, kind: str) -> Conflicts:
    return {
        f"--data-dir is for the built-in datasets; give the {kind}'s whole path in --dataset": (
            config.data_dir is not None
        ),
        f"--partition natural needs users; give each node a {kind}, with {RANK} in --dataset": (
            config.partition == "natural"
        ),
        f"each node reads a whole {kind} of its own, so --partition does not apply": (
            config.file_per_node and config.partition is not None
        ),
    }


def _own_conflicts(config: JobOptions) -> Conflicts:
    return {
        "--classes needs a --dataset FILE": bool(config.classes) and config.pretrained is None,
        "your own --dataset makes its own shards, so --partition does not apply": (
            config.partition is not None
        ),
    }


FILES = DataForm(
    lambda name: bool(kind_of(name)),
    "peerfl.jobs.table:TableJob",
    "peerfl.jobs.text:TextJob",
    model="mlp",
    takes=DATA_OPTIONS.keys() - {"collate"},
    defaults={"optimizer": "adamw", "lr": 3e-3, "weight_decay": 0.01},
    sgd_defaults={"lr": 0.01, "weight_decay": 5e-4},
    conflicts=_file_conflicts,
)
OWN_DATA = DataForm(
    is_reference,
    "peerfl.jobs.own_data:OwnDataJob",
    "peerfl.jobs.own_data:PretrainedOwnDataJob",
    is_path=False,
    takes=("target", "classes", "collate"),
    conflicts=_own_conflicts,
)
BUILT_IN = DataForm(
    lambda name: name.lower() in DATASETS, "peerfl.jobs.built_in:BuiltInJob", is_path=False
)
IMAGES = DataForm(
    _names_a_folder,
    "peerfl.jobs.images:ImageJob",
    "peerfl.jobs.images:ImageJob",
    model=IMAGE_MODEL,
    takes=("test_data", "classes", "stratify"),
    conflicts=_image_conflicts,
)
FORMS = [BUILT_IN, FILES, OWN_DATA, IMAGES]  # the first that matches applies


def form_of(dataset: str) -> DataForm | None:
    return next((form for form in FORMS if form.matches(dataset)), None)


def job_defaults(config: JobOptions) -> dict[str, Any]:
    """What replaces the options' own defaults, which suit the built-in datasets."""
    sgd = "optimizer" in config.model_fields_set and config.optimizer == "sgd"
    common: dict[str, Any] = (
        {"rule": "peerguard"} if config.members or config.form is not BUILT_IN else {}
    )
    common |= {"stratify": True} if "stratify" in config.form.takes else {}
    if config.pretrained:
        lr = 1e-3 if sgd else 5e-4 if config.lora else 1e-4
        return common | {"optimizer": "adamw", "lr": lr, "weight_decay": 0.01, "batch_size": 16}
    return {**common, **config.form.defaults, **(config.form.sgd_defaults if sgd else {})}


def rule_defaults(config: JobOptions, is_tuned: bool = False) -> dict[str, Any]:
    """What `peerguard` turns on, for the jobs on which that was measured to be safe.

    `is_tuned` is whether the user gave the optimizer or its rate, which a stored run cannot tell.
    """
    if config.rule != "peerguard":
        return {}
    defaults: dict[str, Any] = {"settle": "auto"}
    if not is_reference(config.model or "") and not config.pretrained:
        # Small tables overfit sooner.
        momentum = 0.3 if config.reads_files else 0.5
        is_long = (config.horizon or config.rounds) > MOMENTUM_ROUNDS
        defaults["outer_momentum"] = 0.0 if is_tuned or is_long else momentum
        spec = DATASETS.get(config.dataset)
        defaults["logit_adjustment"] = bool(spec and spec.equal_classes and config.loss == "auto")
    return defaults


def job_conflicts(config: JobOptions) -> Conflicts:
    form, hub = config.form, config.pretrained is not None
    for_hub = {"--lora": config.lora, "--text": config.text, "--max-length": config.max_length}
    is_gone = form is IMAGES and not os.path.isdir(for_rank(config.dataset, config.rank or 0))
    return {
        f"--dataset: {not_a_file(config.dataset)}": (
            is_gone and bool(config.target or config.text or config.schema)
        ),
        **{
            f"--{key.replace('_', '-')} needs {needed}": bool(getattr(config, key))
            for key, needed in DATA_OPTIONS.items()
            if key not in form.takes
        },
        **{f"{key} needs --model {HUB}NAME": bool(v) and not hub for key, v in for_hub.items()},
        f"--model {HUB} needs a name or a folder after it": config.pretrained == "",
        f"--model {config.model} needs a --dataset FILE or FOLDER, or a dataset of your own": (
            hub and not form.pretrained_job
        ),
        "your own --dataset needs a --model": not (config.model or form.model or form is BUILT_IN),
        **form.conflicts(config),
        "--classes needs two or more names": len(config.class_names) == 1,
    }


def kept_schema(config: JobOptions) -> Path | None:
    """The copy in the run's folder, once the run has started."""
    if config.out and all((config.out / name).is_file() for name in ("config.yaml", SCHEMA_FILE)):
        return config.out / SCHEMA_FILE
    return None


def require_shared_schema(config: JobOptions) -> None:
    """A node that scaled a table by its own rows would train another model than its neighbours."""
    if config.reads_files and not (config.pretrained or config.schema or kept_schema(config)):
        raise InputError(
            "a node needs the --schema that all sites share; one site makes it with: "
            f"peerfl schema {for_rank(config.dataset, config.rank or 0)} "
            f"--target {config.target} --to {SCHEMA_FILE}"
        )
