"""Local training of `tiny`, against an eager loop over a DataLoader."""

from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import baselines
from benchmarks.results import Result, Row, Setup
from benchmarks.timing import median_seconds
from peerfl.config import Config
from peerfl.config.datasets import DATASETS
from peerfl.jobs import make_job
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica


def make_learner(config: Config) -> Learner:
    replica = Replica(make_job(config).model(0).to(config.device), own_storage=True)
    return Learner(config, 0, replica, make_job(config).shards([0])[0])


def plain_model(learner: Learner) -> torch.nn.Module:
    """The baseline's model, with the learner's weights."""
    model = baselines.tiny_cnn(DATASETS[learner.config.dataset].classes).to(learner.config.device)
    model.load_state_dict(learner.module.state_dict())
    return model


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    config = Config(nodes=1, model="tiny", max_samples=setup.pick(2048, 128), device=setup.device)
    learner = make_learner(config)
    samples = len(learner.train_data)
    # The baseline gets its images ready made, while peerfl standardises each batch.
    dataset = TensorDataset(*learner.train_data.batch(np.arange(samples)))
    loader = DataLoader(dataset, config.batch_size, shuffle=True)
    ours = partial(learner.train, 0)
    baseline = partial(baselines.train, config, plain_model(learner), loader)
    seconds = median_seconds({"peerfl": ours, "baseline": baseline}, setup.pick(9, 1))
    speedup = seconds["baseline"] / seconds["peerfl"]
    row = Row(
        "local training, `tiny`",
        f"{samples / seconds['peerfl']:,.0f} samples a second: {speedup:.2f}× the baseline's speed",
    )
    return Result([row], {"seconds": seconds, "samples": samples})
