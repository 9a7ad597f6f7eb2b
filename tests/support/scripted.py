"""A quick task for real nodes, with faults that fire at a given rank, round and phase."""

import gc
import json
import logging
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from peerfl.defense.rules.peerguard import PeerGuard
from peerfl.defense.rules.radius import SketchGuard

FAULTS = json.loads(os.environ.get("FAULTS", "[]"))
PACE = float(os.environ.get("PACE", 0))
now = {"rank": None, "round": 0}


def strike(phase):
    for index, fault in enumerate(FAULTS):
        marker = Path(os.environ["MARKERS"], f"fired-{index}")
        due = (fault["rank"], fault["round"], fault["phase"]) == (now["rank"], now["round"], phase)
        if due and not marker.exists():
            marker.touch()
            act(fault["action"])


def act(action):
    if action == "raise":
        raise ZeroDivisionError("a mistake in the user's code")
    if action in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    elif isinstance(action, str):  # hold until the test makes this file
        while not Path(os.environ["MARKERS"], action).exists():
            time.sleep(0.02)
    else:
        time.sleep(action)


def note_timeouts(record):
    """Puts each timeout in order with the rounds, so that no test needs a clock."""
    if "going on without it" in record.getMessage():
        with Path(os.environ["MARKERS"], f"timeouts-{now['rank']}").open("a") as file:
            print(now["round"], file=file)
    return True


if "MARKERS" in os.environ:
    logging.getLogger("peerfl").addFilter(note_timeouts)


class Rule(SketchGuard):
    def begin(self, context):
        now["round"] = context.round
        strike("sketch")
        super().begin(context)

    def screen(self, neighbours, sketches):
        strike("request")
        return super().screen(neighbours, sketches)

    def verify(self, rank, model, distance):
        strike("pull")
        return super().verify(rank, model, distance)

    def mix(self):
        strike("mix")
        now["round"] += 1
        return super().mix()


class Guard(PeerGuard):
    def begin(self, context):
        now["round"] = context.round + 1  # in which it trains next
        super().begin(context)


class Model(nn.Linear):
    def forward(self, inputs):
        if self.training:
            strike("train")
            time.sleep(PACE)
        return super().forward(inputs)


def model():
    return Model(8, 2)


class Counting(Model):
    """Notes how many objects a full garbage collection would have to walk."""

    def __init__(self):
        super().__init__(8, 2)
        gc.unfreeze()  # as in a process that the harness has not forked

    def forward(self, inputs):
        Path(os.environ["MARKERS"], "objects").write_text(str(len(gc.get_objects())))
        return super().forward(inputs)


def wider():
    return nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2))


def huge():
    """Too large for a socket's buffer, so that a fault can fall in the middle of a transfer."""
    module = model()
    module.ballast = nn.Parameter(torch.ones(4_500_000))
    return module


def data(rank, nodes):
    now["rank"] = rank
    strike("load")
    inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(rank))
    targets = (inputs.sum(dim=1) > 0).long()
    return TensorDataset(inputs[:32], targets[:32]), TensorDataset(inputs[32:], targets[32:])
