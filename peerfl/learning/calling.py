"""How a batch's inputs are passed to a module, going by the signature of its `forward`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from peerfl.data.samples import Fields
from peerfl.learning.batching import Batching


def caller(module: nn.Module, inputs: Any) -> Callable[[Any], Any]:
    """Several inputs are unpacked as `forward`'s arguments, unless it takes them as one."""
    signature = signature_of(module)
    if takes_keywords(module, inputs):

        def is_input(key: str, value: Any) -> bool:
            return key in signature.parameters or isinstance(value, Tensor)

        def call(inputs: Any) -> Any:
            return module(**{k: v for k, v in inputs.items() if is_input(k, v)})

        batching = getattr(module, "batching", None)
        return partial(batching, call) if isinstance(batching, Batching) else call
    if isinstance(inputs, Mapping):
        lone = isinstance(inputs, Fields) and len(inputs) == 1
        return (lambda inputs: module(*inputs.values())) if lone else module
    unpacks = isinstance(inputs, list | tuple) and _binds(signature, *inputs)
    # Collation makes a list of an example's own tuple, which may be meant as one argument.
    if unpacks and (type(inputs) is tuple or not _binds(signature, inputs)):
        return lambda inputs: module(*inputs)
    return module


def map_tensors(function: Callable[..., Any], inputs: Any, *others: Any) -> Any:
    """Applies a function to each tensor of a batch's inputs, and those at its place in others."""
    if isinstance(inputs, Tensor):
        return function(inputs, *others)
    if isinstance(inputs, Fields):
        return Fields(map_tensors(function, dict(inputs), *map(dict, others)))

    def apply(first: Any, *rest: Any) -> Any:
        return function(first, *rest) if isinstance(first, Tensor) else first

    return tree_map(apply, inputs, *others)


def takes_keywords(module: nn.Module, inputs: Any) -> bool:
    if not isinstance(inputs, Mapping):
        return False
    signature = signature_of(module)
    named = {key: inputs[key] for key in inputs if key in signature.parameters}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    takes_all = takes_any or all(
        key in named or not isinstance(inputs[key], Tensor) for key in inputs
    )
    # The target comes apart from the inputs, and a model with its own loss may require it.
    labels = {"labels": None} if "labels" in signature.parameters else {}
    return takes_all and _binds(signature, **named | labels)


def _binds(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def signature_of(module: Any) -> inspect.Signature:
    """Of the `forward` within whatever torch or peft has wrapped around it."""
    if isinstance(module, nn.DataParallel):
        return signature_of(module.module)
    if hasattr(module, "_orig_mod"):  # compiled
        return signature_of(module._orig_mod)
    if hasattr(module, "get_base_model"):
        return signature_of(module.get_base_model())
    if isinstance(module, torch.jit.ScriptModule):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return inspect.Signature(
            [
                inspect.Parameter(
                    each.name, kind, default=None if each.has_default_value() else empty
                )
                for each in cast(Any, module.forward).schema.arguments[1:]
            ]
        )
    return inspect.signature(module.forward)
