"""Spreads a model over a site's processes, for `--processes` and `--shard`."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from peerfl.errors import InputError

LISTS = (nn.ModuleList, nn.Sequential)


class Root(nn.Module):
    """Its forward pass is any work with the model, so that DDP and FSDP2 see the loss too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.groups = model, list[Any]()

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def replicated(model: nn.Module, device: torch.device) -> nn.Module:
    root = Root(model)
    root.unused = nn.Parameter(torch.zeros(1))  # or DDP warns that it has found none
    return DistributedDataParallel(root.to(device), find_unused_parameters=True)


def sharded(model: nn.Module, device: torch.device) -> nn.Module:
    """Each block goes to the device only as it is sharded."""
    if scalars := [name for name, each in model.named_parameters() if not each.dim()]:
        raise InputError(f"--shard cannot divide {scalars[0]}; give it the shape (1,)")
    mesh, root = init_device_mesh(device.type, (dist.get_world_size(),)), Root(model)
    root.groups.append(hosts := dist.new_group(backend="gloo"))  # on which no device has to wait
    for number, block in enumerate((*_blocks(model, _uses(model)), root)):
        block.register_forward_hook(_without_views)
        fully_shard(block, mesh=mesh)
        block.register_forward_pre_hook(partial(_require_same, hosts, number), prepend=True)
    root.register_forward_hook(partial(_require_same, hosts, -1))
    return root


def _without_views(block: nn.Module, inputs: Any, outputs: Any) -> Any:
    """FSDP2 loses its hook on a view that the next layer changes in place."""
    if not any(map(_is_trained_view, tree_leaves(outputs))):
        return outputs
    return tree_map_only(_is_trained_view, Tensor.clone, outputs)


def _is_trained_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._is_view()


def _require_same(group: Any, number: int, *call: Any) -> None:
    """Processes that entered different blocks would gather each other's weights, unnoticed."""
    ends = torch.tensor([number, -number], device="cpu")
    dist.all_reduce(ends, dist.ReduceOp.MAX, group)
    if ends.sum():
        raise InputError(
            "the model skips layers, by chance or by its inputs, and --shard needs every process "
            "to run the same ones; leave out --shard"
        )


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers, unless they share weights with the rest."""
    for child in module.children():
        if not isinstance(module, LISTS) or isinstance(child, (*LISTS, nn.ModuleDict)):
            yield from _blocks(child, uses)
        elif (own := _uses(child)) and all(uses[key] == own[key] for key in own):
            yield child
