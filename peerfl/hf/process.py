"""One independent Trainer in each of torchrun's processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import TrainingArguments

TORCHRUNS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@contextmanager
def own_process() -> Iterator[None]:
    """Under torchrun, make `TrainingArguments` and the `Trainer` in here.

    Otherwise transformers takes the nodes for one data-parallel job, and averages their gradients.
    Nodes that share a host get a GPU each, in turn.
    """
    hidden = {name: os.environ.pop(name) for name in TORCHRUNS if name in os.environ}
    with ExitStack() as stack:
        stack.callback(os.environ.update, hidden)
        if "LOCAL_RANK" in hidden and hidden.get("LOCAL_WORLD_SIZE") != "1":
            stack.enter_context(_on_one_gpu(int(hidden["LOCAL_RANK"])))
        yield


@contextmanager
def _on_one_gpu(local_rank: int) -> Iterator[None]:
    """Gives new arguments one GPU, where they would take the first and spread over all.

    They have no option for it, and CUDA_VISIBLE_DEVICES is ignored once anything has asked CUDA
    for its devices, as loading a model may have.
    """
    kind: Any = TrainingArguments
    original = kind.__post_init__

    def post_init(arguments: Any) -> None:
        original(arguments)
        if arguments.device.type == "cuda":
            gpu = torch.device("cuda", local_rank % torch.cuda.device_count())
            arguments._setup_devices = arguments.distributed_state.device = gpu
            arguments._n_gpu = 1
            torch.cuda.set_device(gpu)

    kind.__post_init__ = post_init
    try:
        yield
    finally:
        kind.__post_init__ = original
