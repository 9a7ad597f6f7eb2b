"""A site of several processes, under torch's DDP or FSDP2, as one node.

The first process is the node. It keeps the whole model in host memory, and has all the processes
do whatever needs the model to run.
"""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from peerfl.errors import InputError


def is_parallel(model: nn.Module) -> bool:
    """It goes by names, since importing FSDP takes every node a second."""
    kinds = {kind.__name__ for part in model.modules() for kind in type(part).__mro__}
    if older := kinds & {"FullyShardedDataParallel", "DeepSpeedEngine"}:
        raise InputError(f"peerfl cannot mix a {older.pop()}; use FSDP2's fully_shard, or DDP")
    return bool(kinds & {DistributedDataParallel.__name__, "FSDPModule"})
