"""What was understood of a file is said and kept, and so is where it disagrees with the schema."""

import json

import pytest

import peerfl
from peerfl.data.files import site
from peerfl.data.files.formats import delimited, text
from tests.support.tables import command, patients, read_csv, write_csv

BRIEF = {"target": "risk", "nodes": 2, "rounds": 1, "threads": 1}
ROWS = [
    row | {"smokes": ["yes", "no"][i % 2], "PatientID": f"00{i}", "ward": "AB"[i % 3 > 0]}
    for i, row in enumerate(patients(120))
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table = write_csv(folder / "t.csv", [*ROWS, ROWS[0] | {"risk": ""}])
    peerfl.simulate(dataset=str(table), out=folder / "run", ignore="ward", **BRIEF)
    command("export", folder / "run", "--to", folder / "model")
    return folder


def predict(trained, folder, rows, *options, status=0):
    arguments = trained / "model", write_csv(folder / "new.csv", rows), "--to", folder / "out.csv"
    said = command("predict", *arguments, *options, status=status)
    return said if status else read_csv(folder / "out.csv")


def test_a_run_says_and_keeps_what_it_understood(trained, tmp_path, caplog, monkeypatch):
    reads, read = [], site.read_table
    monkeypatch.setattr(site, "read_table", lambda *given: reads.append(given) or read(*given))
    peerfl.simulate(dataset=str(trained / "t.csv"), out=tmp_path, ignore="ward", **BRIEF)
    said = " ".join(caplog.text.split())
    assert len(reads) == 1
    assert "t.csv: 120 rows; left out 1 row without a target" in said
    assert "Numbers: age, cost, weight Categories: city, smokes" in said
    assert "PatientID (an identifier)" in said and "ward (by --ignore)" in said
    kept = json.loads((tmp_path / "node-1/table.json").read_text())
    assert {"name": "PatientID", "kind": "ignored", "reason": "an identifier"} in kept["columns"]
    assert kept["training"]["left_out"] == {"without a target": 1}


def test_a_copy_of_the_target_is_named(tmp_path):
    rows = [
        row | {"code": len(row["risk"]) + ord(row["risk"][0]), "cents": 100 * row["cost"]}
        for row in ROWS
    ]
    path = write_csv(tmp_path / "t.csv", rows)
    for target, copy in [("risk", "code"), ("cost", "cents")]:
        said = command("schema", path, "--target", target)
        assert f"'{copy}' is a copy of the target" in said and said.count("a copy") == 1


CHANGES = {
    "'age' is empty": lambda row: {"age": ""},
    "'weight' is mostly far outside": lambda row: {
        "weight": row["weight"] and 2.2 * float(row["weight"])
    },
    "'age' is mostly far outside": lambda row: {"age": row["age"] / 100},
    "'city' mostly holds values that the schema does not list": lambda row: {
        "city": row["city"][:3]
    },
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_column_that_does_not_fit_is_named_by_check_and_refused_by_predict(
    trained, tmp_path, message
):
    rows = [row | CHANGES[message](row) for row in ROWS]
    refusal = predict(trained, tmp_path, rows, status=2)
    assert message in refusal and "--force" in refusal
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]
    assert len(predict(trained, tmp_path, rows[:1])) == 1
    assert len(predict(trained, tmp_path, rows, "--force")) == len(rows)
    said = command(
        "check", "--dataset", tmp_path / "new.csv", "--schema", trained / "run/schema.json"
    )
    assert message in said and said.count("Warning: in") == 1


def test_check_names_new_categories_and_missing_classes_but_the_folder_quotes_none(
    trained, tmp_path
):
    rows = [row for row in ROWS if row["risk"] != "low"] + [
        ROWS[0] | {"city": "Bonn", "risk": "high"}
    ]
    flags = (
        "--dataset",
        write_csv(tmp_path / "t.csv", rows),
        "--schema",
        trained / "run/schema.json",
    )
    said = command("check", *flags)
    assert "'Bonn', in 1 of" in said and "lacks some of the classes ('low')" in said
    command("simulate", *flags, "--nodes", 2, "--rounds", 1, "--out", tmp_path / "run")
    kept = (tmp_path / "run/node-0/table.json").read_text()
    assert "does not list" in kept and "Bonn" not in kept


def test_what_the_training_rows_lacked_too_is_no_reason_to_refuse(trained, tmp_path):
    rows = [row | {"age": ""} for row in ROWS]
    files = {
        "dataset": str(write_csv(tmp_path / "t.csv", rows)),
        "schema": trained / "run/schema.json",
    }
    command(
        "export",
        peerfl.simulate(**files, out=tmp_path / "run", **BRIEF).out,
        "--to",
        tmp_path / "model",
    )
    assert len(predict(tmp_path, tmp_path, rows)) == len(rows)


@pytest.mark.parametrize("spelling", [("TRUE", "FALSE"), ("1", "0"), ("Y", "N")])
def test_spellings_of_yes_and_no_are_one(trained, tmp_path, spelling):
    rows = [row | {"smokes": spelling[row["smokes"] == "no"]} for row in ROWS]
    assert predict(trained, tmp_path, rows) == predict(trained, tmp_path, ROWS)


def test_predictions_have_each_class_and_the_identifiers(trained, tmp_path, monkeypatch):
    rows = [*ROWS, ROWS[0] | {"PatientID": "=1+1"}]
    whole = predict(trained, tmp_path, rows)
    shares = [f"probability_{name}" for name in ("high", "low", "mild")]
    assert list(whole[0]) == ["row", "prediction", "probability", *shares, "PatientID", "ward"]
    assert [row["PatientID"] for row in whole] == [*(row["PatientID"] for row in ROWS), "'=1+1"]
    for row in whole:
        assert sum(float(row[name]) for name in shares) == pytest.approx(1, abs=1e-5)
        best = float(row[f"probability_{row['prediction']}"])
        assert (
            best
            == max(float(row[n]) for n in shares)
            == pytest.approx(float(row["probability"]), abs=1e-4)
        )
    monkeypatch.setattr(text, "BLOCK", 300)
    monkeypatch.setattr(delimited, "CHARACTERS_PER_COLUMN", 0)
    for streamed, row in zip(predict(trained, tmp_path, rows), whole, strict=True):
        assert [streamed[name] for name in ("row", "prediction", "PatientID")] == [
            row[name] for name in ("row", "prediction", "PatientID")
        ]


@pytest.mark.parametrize(("name", "cause"), [("agee", "agee.*age"), ("Age", "has the model read")])
def test_a_schema_cannot_bring_back_a_column_that_was_to_be_ignored(trained, tmp_path, name, cause):
    files = {"dataset": str(trained / "t.csv"), "schema": trained / "run/schema.json"}
    with pytest.raises(peerfl.InputError, match=cause):
        peerfl.simulate(**files, out=tmp_path, ignore=name, **BRIEF)
