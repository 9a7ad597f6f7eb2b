"""Reading the files that people write, and writing ours whole or not at all."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from peerfl.errors import InputError, PeerflError

MAX_BYTES = 16 << 20
MAX_YAML_BYTES = 256 << 10
MAX_DEPTH = 8
_COMMENT = re.compile(r"(?<![^\W\d])#")  # but not within a name, as in site#2
# Such as #REF! and #N/A, in any language; and the #### of a column that is too narrow.
_CELL_ERROR = re.compile(r'(?:^|[\s,;"])(#[¡¿]?[A-Z/0]{3,}[!?]|#N[/]?[ADV]\b|###+(?="?[,;\t]))')


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 10} KiB")
    return text


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields "file:line" and each line that holds more than a comment."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if "#" in line:
            if error := _CELL_ERROR.search(line):
                raise InputError(f"{path}:{number}: {error[1]} is a spreadsheet's error value")
            line = _COMMENT.split(line, 1)[0]
        if line.strip(' \t,;"'):
            yield f"{path}:{number}", line


def read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields "file:line" and the cells of each row, split at commas, semicolons or spaces."""
    for where, line in read_lines(path):
        words = line.replace(",", " ").replace(";", " ").split()
        if cells := [cell for word in words if (cell := word.strip('"'))]:
            yield where, cells


def read_yaml(path: Path) -> dict[str, Any]:
    """A mapping with normalised keys. Scalars stay text, for the settings to interpret."""
    return parse_yaml(path, read_text(path, MAX_YAML_BYTES))


def parse_yaml(path: Path, text: str) -> dict[str, Any]:
    """As `read_yaml`, for text that has been read from `path`."""
    try:
        _check_structure(path, text)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    content = _build(path, root) if root else None
    if not isinstance(content, dict | None):
        raise InputError(f"{path}:1: expected `key: value` lines")
    return content or {}


def _check_structure(path: Path, text: str) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        where = f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(event, yaml.AliasEvent):
            raise InputError(f"{where}: YAML aliases are not supported; write the value out")


class Key(str):
    """A YAML key that remembers its file and line, for error messages."""

    where: str


class Null(str):
    """`null` or `~` in a list, as it was spelt: a name among classes, but no value on an axis."""


def _build(path: Path, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [Null(n.value) if n.tag.endswith(":null") else _build(path, n) for n in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    mapping: dict[str, Any] = {}
    for name, value in node.value:
        key = Key(str(name.value).lower().replace("-", "_"))
        key.where = f"{path}:{name.start_mark.line + 1}"
        if key in mapping:
            raise InputError(f"{key.where}: duplicate key {key!r}")
        mapping[key] = _build(path, value)
    return mapping


def refuse_to_replace(path: Path, is_ours: Callable[[Path], bool], advice: str) -> None:
    """Lets a path pass that is free, an empty file, or a file that `is_ours` to write again."""
    try:
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path))):
            return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} exists, and what it holds would be lost; {advice}")


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` in one step."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # a writer may put a private file of its own there
        yield partial
        partial.chmod(mode)
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PeerflError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | str, durable: bool = False) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
