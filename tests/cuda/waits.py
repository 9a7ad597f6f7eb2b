"""Counts the calls in which the host waits for the GPU, be it real or the stand-in.

Those are the calls that read its numbers, that give a result whose shape depends on them, or that
copy to it or from it. A wait inside any other kernel, or in a backward pass, is not seen.
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import peerfl
from tests.cuda.stand_in import tensors_in

PACKAGE = str(Path(peerfl.__file__).parent)
READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
COPIES = {"to", "cpu", "cuda", "type_as", "copy_"}
MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def _waits(name, args, result):
    tensors = tensors_in(args)
    if name in MAKERS:
        source = args[name == "new_tensor"]
        return result.is_cuda != getattr(source, "is_cuda", False)
    if name in COPIES:
        return result.is_cuda != args[name == "copy_"].is_cuda
    if name in ("__getitem__", "__setitem__"):
        is_awkward = (each.dtype == torch.bool or each.is_cpu for each in tensors_in(args[1:2]))
        is_copy = any(each.is_cuda != args[0].is_cuda for each in tensors_in(args[2:]))
        return is_copy or (args[0].is_cuda and any(is_awkward))
    is_shaped = name in SHAPES or (name == "where" and len(args) == 1)
    is_shaped |= name == "repeat_interleave" and isinstance(args[-1], Tensor)
    return (name in READS or is_shaped) and any(each.is_cuda for each in tensors)


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()  # by the function of peerfl that caused them

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if _waits(getattr(func, "__name__", ""), args, result):
            frame = sys._getframe()
            while frame.f_back and not frame.f_code.co_filename.startswith(PACKAGE):
                frame = frame.f_back
            self.counts[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1
        return result
