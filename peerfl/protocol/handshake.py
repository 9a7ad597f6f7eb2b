"""What a node says of its settings, job and weights in the handshake."""

import hashlib
import math
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.data.files.cells import key
from peerfl.defense import capabilities
from peerfl.defense.base import Rule
from peerfl.defense.sketch import CountSketch
from peerfl.jobs import make_job
from peerfl.learning.pretrained import pretrained_parameters
from peerfl.learning.replica import Replica
from peerfl.network.parameters import (
    CLASSES,
    FINGERPRINT,
    FINGERPRINT_SIZE,
    FROZEN,
    GRAPH,
    INITIAL,
    PRETRAINED,
    REVISION,
    SCHEMA,
    SETTINGS,
    SHAPES,
    TOKENIZER,
    Parameters,
)
from peerfl.topology import Topology

TOLERANCE = 1e-4  # relative; or one rounding step, for a type that is coarser than this
COARSEST = torch.finfo(torch.bfloat16).eps  # a step of float8 would let another model pass
BLOCK = 1 << 18
NORM_FLOOR = 0.01  # a lone bias near zero has a large relative rounding error


def parameters_of(config: Config, rule: Rule, replica: Replica, topology: Topology) -> Parameters:
    job = make_job(config).digest()
    values = {name: getattr(config, name) for name in SETTINGS} | {
        "rule": Path(config.rule).name,  # a user's file may lie elsewhere on each host
        "horizon": config.decay_rounds,
        "settle": f"auto, {config.settling_rounds}" if config.settle == "auto" else config.settle,
        "radius": "travel" if capabilities.caps_radius(rule, config) else "norm",
        "pull_budget": "set" if config.budget else "unset",  # each node may have its own
        "wire_bits": config.bits,
        GRAPH: (hashlib.sha256(topology.links.tobytes()).digest(), topology.probability),
        SHAPES: replica.shapes(),
        SCHEMA: job.schema,
        CLASSES: ",".join(map(key, job.classes)),
        TOKENIZER: job.tokenizer,
        REVISION: job.revision,
    }
    return Parameters(values, _fingerprints(config, replica), job.revision and config.model)


def _fingerprints(config: Config, replica: Replica) -> dict[str, bytes]:
    """`--init independent` frees only the weights that are both random and trained."""
    loaded = set(map(id, pretrained_parameters(replica.module)))
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in replica.module.named_parameters():
        # peft keeps an unused original of each layer that trains whole.
        if name not in replica.personal and ".original_module." not in name:
            kind = INITIAL if parameter.requires_grad else FROZEN
            groups.setdefault(PRETRAINED if id(parameter) in loaded else kind, []).append(parameter)
    if config.init != "shared":
        groups.pop(INITIAL, None)
    return {name: fingerprint(tensors) for name, tensors in groups.items()}


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """A few numbers that tell whether two hosts hold the same weights, up to rounding.

    A digest would not do: one seed gives weights whose last bits depend on the CPU's instruction
    set. Each block is measured against its own norm, so that a small head which differs is not
    lost beside a large body which doesn't.
    """
    sketch_for = cache(partial(CountSketch, size=FINGERPRINT_SIZE))
    parts = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    for tensor in (each.detach() for each in tensors if each.numel()):
        values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
        step = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
        step = min(step, COARSEST)
        for block in values.tensor_split(math.ceil(len(values) / BLOCK)):
            block = block.cpu().double().nan_to_num(0, 1, -1)
            scale = block.norm(dim=0, keepdim=True) + NORM_FLOOR
            direction = sketch_for(len(block))(block) / scale
            parts.append(torch.cat([direction, scale.log()]) / max(TOLERANCE, step))
    joined = torch.cat(parts)
    return FINGERPRINT.pack(*sketch_for(len(joined))(joined).tolist())
