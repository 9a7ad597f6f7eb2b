"""A model of the user's own that tunes pretrained weights trains as an hf:// model does."""

import pytest

import peerfl
from peerfl.config import settings
from peerfl.results.warnings import warnings_in
from peerfl.sweep import read_grid
from tests.support.checkpoints import checkpoint
from tests.support.harness import flags, preload, weights
from tests.support.tables import command

preload("transformers.trainer")
pytestmark = pytest.mark.slow
CODE = """
import pathlib, torch, transformers

class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(pathlib.Path(__file__).parent / "bert")
        self.head = torch.nn.Linear(16, 2)

    def forward(self, ids):
        return self.head(self.body(input_ids=ids).last_hidden_state[:, 0])

def head_only():
    model = Whole()
    model.body.requires_grad_(False)
    return model

def from_scratch():
    model = Whole()
    model.body = transformers.AutoModel.from_config(model.body.config)
    return model

def adapted():
    import peft
    model = Whole()
    model.body = peft.get_peft_model(model.body, peft.LoraConfig(target_modules=["query"]))
    return model

def data(rank, nodes):
    ids = torch.randint(4, 10, (64, 4), generator=torch.Generator().manual_seed(rank))
    return (torch.utils.data.TensorDataset(ids, ids[:, 0] % 2),) * 2
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    checkpoint(folder / "bert", "bert")
    (file := folder / "own.py").write_text(CODE)
    brief = {"rounds": 1, "settle": 0, "threads": 1, "nodes": 2}
    return lambda model="Whole": {"model": f"{file}:{model}", "dataset": f"{file}:data"} | brief


def trained_with(out):
    config = settings.load(out)
    return config.optimizer, config.lr, config.batch_size


@pytest.mark.parametrize(
    "model, given, expected",
    [
        ("Whole", {}, ("adamw", 1e-4, 16)),
        ("Whole", {"optimizer": "sgd", "batch_size": 8}, ("sgd", 1e-3, 8)),
        ("Whole", {"lr": 0.002}, ("sgd", 0.002, 32)),
        ("adapted", {}, ("adamw", 5e-4, 16)),
        ("from_scratch", {}, ("sgd", 0.03, 32)),
        ("head_only", {}, ("sgd", 0.03, 32)),
    ],
)
def test_the_defaults_follow_what_trains(job, tmp_path, model, given, expected):
    peerfl.simulate(**job(model), **given, out=tmp_path, compare_alone=False)
    assert trained_with(tmp_path) == expected and "training" not in "".join(warnings_in(tmp_path))


def test_a_stored_run_keeps_its_rate_and_was_told_of_a_better_one(job, tmp_path):
    peerfl.simulate(**job(), lr=0.03, out=tmp_path, compare_alone=False)
    peerfl.simulate(rounds=2, resume=True, out=tmp_path)
    assert trained_with(tmp_path) == ("sgd", 0.03, 32)
    assert "try --optimizer adamw --lr 0.0001" in "".join(warnings_in(tmp_path))


def test_a_sweep_takes_them_too(job, tmp_path):
    (grid := tmp_path / "grid.yaml").write_text("grid: {optimizer: [null, sgd], lr: [null, 0.5]}")
    cells = read_grid(grid, **job(), out=tmp_path / "sweep").cells
    found = {(cell.config.optimizer, cell.config.lr) for cell in cells}
    assert found == {("adamw", 1e-4), ("sgd", 1e-3), ("sgd", 0.5)}


def test_check_and_real_nodes_take_the_defaults_of_a_simulation(job, bench, tmp_path):
    assert "--optimizer adamw --lr 0.0001 took" in command("check", *flags(**job()))
    simulated = peerfl.simulate(**job(), out=tmp_path / "simulated").out
    bench.plan(2, rule="peerguard")
    bench.start(**job())
    assert bench.finish() == {0: 0, 1: 0}
    assert trained_with(bench.out) == ("adamw", 1e-4, 16)
    assert all(weights(bench.out, rank) == weights(simulated, rank) for rank in range(2))
