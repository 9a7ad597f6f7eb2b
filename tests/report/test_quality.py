"""A table's figures, from the last lines printed to the merged report."""

import json
import shutil

import pytest

from peerfl.results.folder import NodeFolder
from peerfl.results.tables import TableNotes
from tests.report.test_report import Page
from tests.support.harness import records, summary
from tests.support.tables import command, write_csv

pytestmark = pytest.mark.slow
ILL = "<i>ill"
BLIND = """
import torch

class Blind(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return 0 * super().forward(x) - 3

def metrics(outputs, targets):
    return {"brier": 7}
"""


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """A model that finds nobody ill. Node 0's test rows are all well; 5 of node 1's are not."""
    folder = tmp_path_factory.mktemp("blind")
    for name, ill in {"all": 8, "test-0": 0, "test-1": 5}.items():
        rows = ({"x": i % 7 + 0.5, "y": ILL if i < ill else "well"} for i in range(20 + 5 * ill))
        write_csv(folder / f"{name}.csv", rows)
    (folder / "own.py").write_text(BLIND)
    printed = command(
        *("simulate", "--dataset", folder / "all.csv", "--test-data", folder / "test-{rank}.csv"),
        *("--target", "y", "--classes", f"well,{ILL}", "--model", f"{folder}/own.py:Blind"),
        *("--metrics", f"{folder}/own.py:metrics", "--rule", "fedavg"),
        *("--nodes", 2, "--rounds", 2, "--out", folder / "run"),
    )
    return folder / "run", printed


def test_a_model_that_finds_nobody_ill_is_named_everywhere(blind):
    out, printed = blind
    page, found = Page(out / "report.html"), summary(out)
    for text in (printed, page.text, command("status", out)):
        assert 'predicts one class only, "well"' in text and "test rows hold one class only" in text
    assert f'none of the test rows of class "{ILL}".' in printed
    assert "94.4%  baseline 94.4%" in printed and "20 to 45 test rows" in printed
    assert found["evaluation"]["predicts_one_class"] == [0, 1]
    assert found["evaluation"]["tested_on_one_class"] == [0]
    assert found["evaluation"]["positive"] == ILL and "i" not in page.tags
    assert [records(out, rank)[-1]["metrics"]["auc"] for rank in (0, 1)] == [None, 0.5]
    assert found["metrics"]["auc"] == 0.5 and "defined at 1 of 2 nodes" in printed
    assert found["metrics"]["brier"] == 7 and "brier 7" in printed.split("Run complete")[1]
    assert ["well", "60", "0"] in page.rows and [ILL, "5", "0"] in page.rows
    assert {"ROC curve", "Calibration"} <= page.charts.keys()


def test_a_merge_carries_the_sites_notes_and_skips_damaged_ones(blind, tmp_path):
    for rank in (0, 1):
        shutil.copytree(blind[0], tmp_path / str(rank))
        shutil.rmtree(tmp_path / str(rank) / f"node-{1 - rank}")
    node = NodeFolder(tmp_path / "1", 1)
    warned = {"column": "x", "kind": "range", "text": "<i>x is far out"}
    TableNotes(
        columns=[{"name": "id", "kind": "ignored", "reason": "a row number"}],
        training={"rows": 1200, "left_out": {"no target": 3}, "disagreements": [warned]},
    ).keep(node)
    (node.path / "alone.json").write_text("{}")
    (tmp_path / "0/node-0/table.json").write_text("[")
    damaged = tmp_path / "0/node-0/evaluation.json"
    damaged.write_text(json.dumps(json.loads(damaged.read_text()) | {"confusion": [[9, 0, 1]]}))
    command("report", tmp_path / "0", tmp_path / "1", "--merge", "--to", out := tmp_path / "all")
    page = Page(out / "report.html")
    assert summary(out)["evaluation"]["nodes"] == [1] and (out / "node-1/alone.json").exists()
    assert ["id", "ignored", "a row number"] in page.rows and [warned["text"]] in page.rows
    assert ["node 1", "dataset", "1,200", "3: no target"] in page.rows
    assert ["well", "40", "0"] in page.rows
