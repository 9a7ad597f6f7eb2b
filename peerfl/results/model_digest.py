"""A model's digest from its file, as `digest_of` gives it from memory. No torch is imported."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

BLOCK = 1 << 20  # bytes
MAX_HEADER = 100_000_000  # safetensors' own limit
TORCH_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}


def model_digest(path: Path, personal: Collection[str]) -> str | None:
    """None if the file holds no model. Without torch, safetensors cannot read bfloat16."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER)))
            start = file.tell()
            for name in sorted(header.keys() - {"__metadata__", *personal}):
                kind, shape = TORCH_TYPES[header[name]["dtype"]], tuple(header[name]["shape"])
                digest.update(f"({name!r}, torch.{kind}, {shape})".encode())
                begin, end = header[name]["data_offsets"]
                if not 0 <= begin <= end <= path.stat().st_size:
                    return None
                file.seek(start + begin)
                while block := file.read(max(0, min(BLOCK, start + end - file.tell()))):
                    digest.update(block)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return digest.hexdigest()
