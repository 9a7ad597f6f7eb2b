"""Private training steps on a table's default model, against a plain Opacus loop."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import Result, Row, Setup
from benchmarks.timing import median_seconds
from peerfl.config import Config
from peerfl.data.files.schema import Classes, Number, Schema
from peerfl.data.samples import DatasetSamples
from peerfl.data.units import Units
from peerfl.learning.models import TableMlp
from peerfl.learning.replica import Replica
from peerfl.privacy.learner import PrivateLearner
from peerfl.privacy.ledger import Ledger, plan
from peerfl.results.folder import NodeFolder

COLUMNS = tuple(Number(name=str(i), mean=0, std=1) for i in range(150))
SCHEMA = Schema(target=Classes(name="y", classes=("no", "yes")), columns=COLUMNS)


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    steps, turns = setup.pick((100, 5), (3, 1))
    options = {"optimizer": "adamw", "local_steps": steps, "rounds": 2 * turns}
    config = Config.model_validate(options | {"epsilon": 3, "device": setup.device})
    rows = config.batch_size * steps
    data = TensorDataset(torch.randn(rows, SCHEMA.width), torch.arange(rows) % 2)
    replica, samples = Replica(TableMlp(SCHEMA).to(setup.device)), DatasetSamples(data)
    learner = PrivateLearner(config, 0, replica, (samples, samples))
    learner.units = Units(learner.keys_of(samples))
    with tempfile.TemporaryDirectory(prefix="peerfl-benchmark-") as out:
        (folder := NodeFolder(Path(out), 0)).path.mkdir()
        learner.ledger = Ledger(plan(config, rows, trials=0), folder)
        ours, baseline = partial(learner.train, 0), _plain_loop(config, data)
        seconds = median_seconds({"peerfl": ours, "baseline": baseline}, turns)
    what = f"a private step, batches of {config.batch_size}, with the ledger's share of the time"
    ratio = seconds["peerfl"] / seconds["baseline"]
    measured = f"{1e3 * seconds['peerfl'] / steps:.0f} ms: {ratio:.2f}× a plain Opacus loop's"
    return Result([Row(what, measured)], {"seconds": seconds})


def _plain_loop(config: Config, data: TensorDataset) -> partial[None]:
    model = TableMlp(SCHEMA).to(config.device)
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
    private = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters(), config.lr),
        data_loader=DataLoader(data, config.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=config.clip_grad,
    )
    return partial(_epoch, config.device, *private)


def _epoch(
    device: str, model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Tensor]
) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
