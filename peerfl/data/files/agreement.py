"""The schema of a run: the one given, the one kept in its folder, or one made from its files."""

from collections.abc import Callable
from pathlib import Path

from peerfl.config import Config
from peerfl.config.jobs import SCHEMA_FILE, kept_schema
from peerfl.data.files.cells import key
from peerfl.data.files.formats.lines import TEXT
from peerfl.data.files.schema import MAX_CATEGORIES, Category, Classes, Number, Schema
from peerfl.errors import InputError, unknown
from peerfl.support.files import refuse_to_replace

REGRESSION = ("mse", "l1")  # losses


def schema_of(config: Config, infer: Callable[[], Schema]) -> Schema:
    kept = kept_schema(config)
    # A resumed run needs only its own copy: the file that it started from may have moved.
    gone = bool(kept and config.resume and config.schema and not config.schema.exists())
    path = kept if gone else config.schema or kept
    schema = _complete(config, Schema.load(path), path) if path else infer()
    if not config.pretrained and not schema.features:
        raise InputError(
            f"{path or config.dataset} has no column of numbers or categories to predict from; for "
            "text, give --text and --model hf://NAME, and if numbers were taken for identifiers, "
            "name them in `peerfl schema --numbers`"
        )
    if kept and config.resume and schema != Schema.load(kept):
        raise InputError(f"{path} differs from {kept}, with which the run started")
    if config.out and not kept:
        refuse_to_replace(config.out / SCHEMA_FILE, schema.is_in, "choose another --out")
    return schema


def _complete(config: Config, schema: Schema, path: Path) -> Schema:
    """The flags choose what the file leaves open, and must agree with the rest."""
    target, text, columns = schema.target, schema.text, schema.columns
    if target is None and config.target:
        named = {key(column.name): column for column in columns}
        if key(config.target) not in named:
            raise InputError(f"{path}: {unknown('column', config.target, named)}")
        target = _as_target(config, named.pop(key(config.target)), path)
        columns = tuple(named.values())
    if config.pretrained:
        text, columns = text or config.text or TEXT, ()
    elif text:
        raise InputError(f"{path} describes text, which needs --model hf://NAME")
    elif target is None:
        raise InputError(f"{path} names no target; give --target")
    schema = schema.model_copy(update={"target": target, "text": text, "columns": columns})
    pairs = {
        "--target": (config.target, schema.target and schema.target.name),
        "--text": (config.text, schema.text),
        "--classes": (",".join(config.class_names), ",".join(schema.classes)),
    }
    for flag, (given, stated) in pairs.items():
        if given and key(given) != key(stated or ""):
            raise InputError(f"{flag} is {given}, but {path} has {stated or 'none'}")
    if read := set(map(key, config.ignore)).intersection(map(key, schema.inputs)):
        raise InputError(f"--ignore leaves out {read.pop()!r}, which {path} has the model read")
    return schema


def _as_target(config: Config, column: object, path: Path) -> Classes | Number:
    if isinstance(column, Number) and column.kind == "number" and not config.classes:
        return column
    listed = column.categories if isinstance(column, Category) else ()
    classes = config.class_names or listed
    # A full list of categories may have been cut short, and one that is a quantity lacks scaling.
    unfit = not config.classes and (len(listed) >= MAX_CATEGORIES or config.loss in REGRESSION)
    if unfit or len(classes) < 2 or len(set(map(key, classes))) < len(classes):
        raise InputError(
            f"{path} does not describe {config.target} as a target; "
            "give distinct --classes, or --target to `peerfl schema`"
        )
    return Classes(name=str(config.target), classes=classes)
