"""A node's share of the machine: threads, and a GPU if one was asked for."""

import torch

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.support.environment import cores, idle_cores

SMALL_MODEL = 10**6  # parameters


def device_of(module: torch.nn.Module) -> str:
    """The `--device` that a user's model is on."""
    kinds = {tensor.device.type for tensor in (*module.parameters(), *module.buffers())}
    if others := kinds - {"cpu", "cuda"}:
        raise InputError(
            f"the model is on the device {min(others)}, but peerfl runs only on cpu and cuda; "
            'move it with model.to("cpu"), or give a Trainer use_cpu=True'
        )
    return "cuda" if "cuda" in kinds else "cpu"


def check_device(config: Config, local_nodes: int) -> None:
    if config.device == "cpu":
        return
    gpus = torch.cuda.device_count()
    if not gpus:
        raise InputError("--device cuda: this torch sees no GPU; use --device cpu")
    if config.processes > 1 and local_nodes > gpus:
        raise InputError(f"--processes needs a GPU for each of the {local_nodes} here, not {gpus}")
    if config.backend == "nccl" and local_nodes > gpus:
        raise InputError(
            f"--backend nccl needs a GPU for each node, but {local_nodes} nodes here would share "
            f"{gpus}; --backend gloo lets them share"
        )


def claim(config: Config, local_nodes: int, local_rank: int = 0) -> torch.device:
    """Sets this process's threads and GPU."""
    check_device(config, local_nodes)
    torch.set_num_threads(config.threads or max(1, cores() // local_nodes))
    if config.device == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def simulation_threads(module: torch.nn.Module) -> int | None:
    """For a large model, the idle cores. None for a small one, which is to have one thread.

    Threads spin while they wait for each other, so more of them than idle cores are slower than
    one. A small model gains little from them, and with one its results never depend on the load.
    """
    large = sum(each.numel() for each in module.parameters()) >= SMALL_MODEL
    return idle_cores() if large else None
