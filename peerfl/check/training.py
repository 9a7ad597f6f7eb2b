"""A short trial of training, on a model of its own that is then thrown away."""

import math
import time
from typing import NamedTuple

from peerfl.config import Config
from peerfl.data.samples import Shard
from peerfl.jobs import Job
from peerfl.learning.learner import Learner
from peerfl.learning.replica import make_replica
from peerfl.node.diagnosis import diagnose
from peerfl.node.fit import measure_fit

STEPS, SECONDS = 40, 20.0  # it ends at the first of these


class Outcome(NamedTuple):
    steps: int
    loss_before: float
    loss_after: float
    warning: str | None


def try_training(job: Job, rank: int, shard: Shard) -> Outcome:
    config = job.config
    # Rounds of one step, so that it can stop after any. A warm-up keeps its share of them.
    brief = config.model_copy(
        update={"rounds": STEPS, "horizon": None, "schedule": "constant", "keep_optimizer": True}
        | {"local_steps": 1, "local_epochs": 1, "round_seconds": None}
    )
    replica = make_replica(config, job.model(rank), config.device)
    learner = Learner(brief, rank, replica, shard)
    before, begun = measure_fit(learner), time.monotonic()
    for round in range(STEPS):
        learner.train(round)
        if (seconds := time.monotonic() - begun) >= SECONDS:
            break
    after, steps = measure_fit(learner), learner.steps
    run_steps = config.rounds * _steps_in_a_round(config, len(learner.train_data), seconds / steps)
    warning = diagnose(learner, before, after, run_steps, warming_up=round < config.warmup * STEPS)
    return Outcome(steps, before.loss, after.loss, warning)


def _steps_in_a_round(config: Config, samples: int, seconds_a_step: float) -> float:
    if config.round_seconds:
        return config.round_seconds / seconds_a_step
    return config.local_steps or config.local_epochs * math.ceil(samples / config.step_size)
