"""A stand-in for a GPU, which checks where tensors lie and computes on the CPU.

A tensor is on the stand-in if its storage is marked, so views and `.data` follow. What CUDA would
refuse raises `WrongDevice`. It cannot show a GPU's rounding, a missing kernel, NCCL, or a fault
inside a backward pass.
"""

from contextlib import contextmanager
from threading import Thread
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
PROPERTIES = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
# These take tensors of two devices, and the result lies with the first.
ACROSS = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}


class WrongDevice(BaseException):
    """Not an Exception, so that no handler can take it for a user's fault and carry on."""


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_stand_in")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _place(result, gpu):
    if gpu:
        for tensor in tensors_in([result]):
            tensor.untyped_storage().on_stand_in = True
    return result


def _is_cuda(device):
    return torch.device(device).type == "cuda"


def _move(tensor, gpu, convert):
    result = convert(tensor)
    if gpu != on_gpu(result) and result is tensor:
        result = tensor.clone()
    return _place(result, gpu)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        gpu, dtype, layout = on_gpu(args[0]), args[0].dtype, None
    else:
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
        gpu = on_gpu(tensor) if device is None else _is_cuda(device)
    options = {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
    return _move(tensor, gpu, lambda each: each.to(**options))


MOVES = {
    "to": _to,
    "cpu": lambda tensor: _to(tensor, "cpu"),
    "cuda": lambda tensor, *_: _to(tensor, GPU),
    "type_as": _to,
}


def _check_indexing(tensor, index, value=None):
    """An index may stay on the CPU. So may a value, if it is a scalar or is copied to a slice."""
    indices = tensors_in([index])
    if not on_gpu(tensor) and any(on_gpu(each) and each.dim() for each in indices):
        raise WrongDevice("a tensor on the CPU has an index on the GPU")
    scattered = any(each.dim() for each in indices) and isinstance(value, Tensor) and value.dim()
    if scattered and on_gpu(value) != on_gpu(tensor):
        raise WrongDevice("a tensor is assigned values from another device, by an index")


def _check_together(name, tensors, out):
    """Only a scalar that is read may stay on the CPU."""
    in_place = name.endswith("_") and not name.endswith("__")
    in_place |= name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__")
    written = tensors[:1] if in_place else tensors_in([out])
    read = tensors if name in ("stack", "cat") else [each for each in tensors if each.dim()]
    if not all(map(on_gpu, written + read)):
        raise WrongDevice(f"{name} has tensors on the GPU and on the CPU")


class StandIn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            if func in PROPERTIES:
                return PROPERTIES[func] if on_gpu(args[0]) else func(*args)
            result = func(*args)
            return _place(result, isinstance(result, Tensor) and on_gpu(args[0]))  # `.grad`
        if name in ("__set__", "device", "_parse_to", "backward"):
            return func(*args, **kwargs)
        if name == "is_pinned":
            return hasattr(args[0].untyped_storage(), "pinned_for_stand_in")
        if kwargs.get("pin_memory"):
            result = func(*args, **kwargs | {"pin_memory": False})
            result.untyped_storage().pinned_for_stand_in = True
            return result
        if name in MOVES:
            return MOVES[name](*args, **kwargs)

        tensors = tensors_in((*args, *kwargs.values()))
        gpu = any(map(on_gpu, tensors))
        if (device := kwargs.get("device")) is not None:
            gpu = _is_cuda(device)
            kwargs = kwargs | {"device": "cpu" if gpu else device}
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return _move(args[0], gpu, lambda each: func(each, *args[1:], **kwargs))
        elif not gpu:
            return func(*args, **kwargs)
        elif name in ("numpy", "__array__") and not kwargs.get("force"):
            raise WrongDevice("NumPy is given a tensor on the GPU")
        elif name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
            gpu = on_gpu(args[0])
        elif name in ACROSS:
            gpu = on_gpu(args[0])
        else:
            _check_together(name, tensors, kwargs.get("out"))
        if gpu and kwargs.get("generator") is not None:
            raise WrongDevice(f"{name} draws on the GPU from a generator of the CPU")
        return _place(func(*args, **kwargs), gpu)


@contextmanager
def stand_in():
    """Within this, "cuda" is the stand-in, also in the threads and forks that are started."""
    run, autocast = Thread.run, torch.autocast.__init__

    def run_checked(thread):
        with StandIn():
            run(thread)

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    cuda = {
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        # The stand-in draws from the CPU's generator, which is seeded and restored anyway.
        "get_rng_state": lambda *_: None,
    }
    for name in ("_lazy_init", "set_device", "synchronize", "manual_seed", "set_rng_state"):
        cuda[name] = lambda *_: None
    threads = mock.patch.object(Thread, "run", run_checked)
    casts = mock.patch.object(torch.autocast, "__init__", autocast_on_cpu)
    with mock.patch.multiple(torch.cuda, **cuda), threads, casts, StandIn():
        yield
