"""Nested tensors and plain values as bytes, for a site's own processes. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from peerfl.data.samples import Fields
from peerfl.errors import InputError

LAYOUT = "layout"
CONTAINERS: dict[str, Any] = {"fields": Fields, "dict": dict, "tuple": tuple, "list": list}


def pack(value: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def describe(each: Any) -> Any:
        if isinstance(each, Tensor):
            plain = each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            tensors[name := str(len(tensors))] = plain
            return ["tensor", name]
        if isinstance(each, Mapping):
            return [
                "fields" if isinstance(each, Fields) else "dict",
                [*map(describe, each.items())],
            ]
        if isinstance(each, list | tuple):
            return ["list" if isinstance(each, list) else "tuple", [*map(describe, each)]]
        if each is None or isinstance(each, str | int | float | np.generic):
            return each.item() if isinstance(each, np.generic) else each
        raise InputError(
            f"a site's processes cannot share a {type(each).__name__}; "
            "let batches and outputs hold tensors, numbers and text"
        )

    layout = bytearray(json.dumps(describe(value)).encode())
    return safetensors.torch.save(tensors | {LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)})


def unpack(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def revive(each: Any) -> Any:
        if not isinstance(each, list):
            return each
        kind, inner = each
        return tensors[inner] if kind == "tensor" else CONTAINERS[kind](map(revive, inner))

    return revive(json.loads(tensors[LAYOUT].numpy().tobytes()))
