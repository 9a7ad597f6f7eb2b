"""A class keeps its name, whatever YAML would take it for."""

import json

import pytest

from peerfl.sweep import read_grid
from tests.support.tables import command, read_csv, write_csv

NAMES = ("null", "~", "yes", "no", "on", "Off", "1.0", "010", "1e3", "0x1F", ".nan", "2024-01-02")
LISTED = f"[{', '.join(NAMES)}]"
JOB = "dataset: t.csv\ntarget: y\nnodes: 2\nrounds: 1\nthreads: 1\n"


@pytest.mark.slow
def test_from_a_config_through_the_run_folder_to_predictions(tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"x": i, "y": NAMES[i % 12]} for i in range(48)])
    (tmp_path / "run.yaml").write_text(f"{JOB}classes: {LISTED}\n")
    run, model = tmp_path / "run", tmp_path / "model"
    command("simulate", tmp_path / "run.yaml", "--out", run)
    command("simulate", "--out", run, "--resume", "--rounds", 2)
    command("export", run, "--to", model)
    assert json.loads((model / "schema.json").read_text())["target"]["classes"] == list(NAMES)
    command("predict", model, table, "--to", tmp_path / "out.csv")
    assert {row["prediction"] for row in read_csv(tmp_path / "out.csv")} <= set(NAMES)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (f"classes: {LISTED}", [NAMES]),
        ("classes:\n  - Null\n  - NULL again", [("Null", "NULL again")]),
        (f"grid:\n  classes: [{LISTED}, null, 'null,a']", [NAMES, (), ("null", "a")]),
    ],
)
def test_in_a_grid_where_null_on_an_axis_is_still_the_default(tmp_path, lines, expected):
    (tmp_path / "grid.yaml").write_text(JOB + lines)
    assert [cell.config.class_names for cell in read_grid(tmp_path / "grid.yaml").cells] == expected
