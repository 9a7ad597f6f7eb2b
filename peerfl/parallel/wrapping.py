"""Spreads a model over a site's processes, for `--processes` and `--shard`."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from peerfl.errors import InputError

LISTS = (nn.ModuleList, nn.Sequential)


class Root(nn.Module):
    """Its forward pass is any work with the model, so that DDP and FSDP2 see the loss too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def replicated(model: nn.Module, device: torch.device) -> nn.Module:
    return DistributedDataParallel(Root(model.to(device)), find_unused_parameters=True)


def sharded(model: nn.Module, device: torch.device) -> nn.Module:
    """Each block goes to the device only as it is sharded."""
    if scalars := [name for name, each in model.named_parameters() if not each.dim()]:
        raise InputError(f"--shard cannot divide {scalars[0]}; give it the shape (1,)")
    mesh, root = init_device_mesh(device.type, (dist.get_world_size(),)), Root(model)
    for block in (*_blocks(model, _uses(model)), root):
        fully_shard(block, mesh=mesh)
    return root


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers, unless they share weights with the rest."""
    for child in module.children():
        if not isinstance(module, LISTS) or isinstance(child, (*LISTS, nn.ModuleDict)):
            yield from _blocks(child, uses)
        elif (own := _uses(child)) and all(uses[key] == own[key] for key in own):
            yield child
