"""Settings for the user's own files and for pretrained models, and the defaults of each job."""

import csv
from pathlib import Path
from typing import Any

from peerfl.config.options import Options
from peerfl.errors import InputError
from peerfl.support.plugins import is_reference

FILE_KINDS = (".csv", ".tsv", ".parquet", ".jsonl", ".txt")
HUB = "hf://"
RANK = "{rank}"
SCHEMA_FILE = "schema.json"


def is_data_file(name: str) -> bool:
    return name.lower().endswith(FILE_KINDS)


def for_rank(path: str | Path, rank: int) -> Path:
    return Path(str(path).replace(RANK, str(rank)))


def split_names(names: str | None) -> tuple[str, ...]:
    """A,B,C, with quotes around a name that holds a comma."""
    rows = csv.reader((names or "").splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


class JobOptions(Options):
    """The settings, and what they say of the model and the data."""

    @property
    def pretrained(self) -> str | None:
        """The name or folder of a Hugging Face model."""
        return self.model.removeprefix(HUB) if self.model and self.model.startswith(HUB) else None

    @property
    def reads_files(self) -> bool:
        return is_data_file(self.dataset)

    @property
    def file_per_node(self) -> bool:
        return self.reads_files and (RANK in self.dataset or self.members is not None)

    @property
    def class_names(self) -> tuple[str, ...]:
        return split_names(self.classes)


def job_defaults(config: JobOptions) -> dict[str, Any]:
    """What replaces the fields' own defaults, which suit the built-in datasets."""
    sgd = "optimizer" in config.model_fields_set and config.optimizer == "sgd"
    if config.pretrained:
        lr = 1e-3 if sgd else 5e-4 if config.lora else 1e-4
        return {"optimizer": "adamw", "lr": lr, "weight_decay": 0.01, "batch_size": 16}
    if config.reads_files:
        lr, decay = (0.01, 5e-4) if sgd else (3e-3, 0.01)
        return {"optimizer": "adamw", "lr": lr, "weight_decay": decay}
    return {}


def job_conflicts(config: JobOptions) -> dict[str, bool]:
    """Each refusal, and whether it applies."""
    files, hub, model = config.reads_files, config.pretrained is not None, config.model or "mlp"
    own_data = is_reference(config.dataset) and not files
    for_files = {
        "--test-data": config.test_data,
        "--schema": config.schema,
        "--target": config.target and not own_data,
        "--text": config.text,
        "--classes": config.classes and not (hub and own_data),
        "--max-length": config.max_length,
    }
    for_hub = {"--lora": config.lora, "--text": config.text, "--max-length": config.max_length}
    labelled = bool(config.target or config.schema)
    return {
        **{f"{key} needs a --dataset FILE": bool(v) and not files for key, v in for_files.items()},
        **{f"{key} needs --model {HUB}NAME": bool(v) and not hub for key, v in for_hub.items()},
        f"--model {HUB} needs a name or a folder after it": config.pretrained == "",
        f"--model {model} needs a --dataset FILE, or a dataset of your own": (
            hub and not files and not own_data
        ),
        f"a .txt file is for a language model: --model {HUB}NAME, without --target": (
            config.dataset.lower().endswith(".txt") and (not hub or config.target is not None)
        ),
        "a table needs --target, the column to predict": files and not hub and not labelled,
        "--classes needs --target, the column that holds them": (
            files and config.classes is not None and not labelled
        ),
        "--classes needs two or more names": len(config.class_names) == 1,
        f"--model {model} cannot read a table; mlp or a model of your own can": (
            files and not is_reference(model) and model != "mlp"
        ),
        "--data-dir is for the built-in datasets; give the file's whole path in --dataset": (
            files and config.data_dir is not None
        ),
        f"--partition natural needs users; give each node a file, with {RANK} in --dataset": (
            files and config.partition == "natural"
        ),
        "each node reads a whole file of its own, so --partition does not apply": (
            config.file_per_node and config.partition is not None
        ),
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
