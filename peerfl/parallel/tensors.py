"""Moves a model between a site's devices and its first process's host, a tensor at a time."""

import ctypes
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from peerfl.errors import InputError

FSDPS_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask for it."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def sharded_like(tensor: Tensor, value: Tensor) -> Tensor:
    """Our part of a whole value, if the tensor is sharded."""
    if not isinstance(tensor, DTensor):
        return value
    return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)


def overwrite(tensor: Tensor, value: Tensor | None) -> None:
    """In every process, with the whole `value` that the first one has."""
    device = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else tensor.device
    sent = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if value is not None:
        sent.copy_(value.detach())
    dist.broadcast(sent.view(-1).view(torch.uint8), 0)
    local(tensor).copy_(local(sharded_like(tensor, sent)))


def trim_heap() -> None:
    """glibc keeps the memory of the tensors that passed, and it would add to training's peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def ddp_groups(model: nn.Module) -> list[Any]:
    parts = model.modules()
    return [each.process_group for each in parts if isinstance(each, DistributedDataParallel)]


def require_whole_world(model: nn.Module) -> None:
    """A site is all of torch's default group."""
    sizes = {each.device_mesh.size() for each in state_of(model) if isinstance(each, DTensor)}
    sizes |= {group.size() for group in ddp_groups(model)}
    if sizes and max(sizes) != dist.get_world_size():
        raise InputError(
            f"the model spans {max(sizes)} of {dist.get_world_size()} processes, and a site is all "
            "of them; start each site with a torchrun of its own"
        )


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward one leaves some weights gathered."""
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def unwrapped(module: Any) -> Any:
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    if isinstance(module, ActivationWrapper):
        return unwrapped(module._checkpoint_wrapped_module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """Without the wrappers, so that a model and its mirror give theirs in the same order."""
    return (part for part in model.modules() if unwrapped(part) is part)


def state_of(model: nn.Module) -> list[Tensor]:
    """Its parameters and stored buffers as they are now, each once."""
    found = (
        tensor
        for part in modules_of(model)
        for name, tensor in (part._parameters | part._buffers).items()
        if tensor is not None and name not in part._non_persistent_buffers_set
    )
    return list({id(tensor): tensor for tensor in found}.values())


def mirror_of(model: nn.Module) -> nn.Module:
    """The plain model, with empty tensors on the host. It holds weights, and is never run."""
    copies: dict[int, Any] = {}
    for tensor in state_of(model):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    for part in (parts := list(modules_of(model))):
        kind = type(part).__bases__[-1] if isinstance(part, FSDPModule) else type(part)
        copies[id(part)] = object.__new__(kind)
    for part in parts:
        own: dict[str, Any] = vars(part) | {name: OrderedDict() for name in FSDPS_HOOKS}
        own["_modules"] = {k: v if v is None else unwrapped(v) for k, v in part._modules.items()}
        for table in ("_modules", "_parameters", "_buffers"):
            own[table] = {name: copies.get(id(each), each) for name, each in own[table].items()}
        vars(copies[id(part)]).update(own)
    return copies[id(unwrapped(model))]
