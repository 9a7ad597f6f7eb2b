"""Sites with different files agree on features, classes and scaling."""

import json
import statistics

import numpy as np
import pytest

from peerfl import Config, InputError
from peerfl.data.files import encoding, inference
from peerfl.data.files.formats import read_table
from peerfl.data.files.inference import infer
from peerfl.data.files.schema import Schema
from peerfl.jobs import make_job
from tests.support.tables import command, patients, write_csv


def table_of(folder, rows, **options):
    return read_table(write_csv(folder / "t.csv", rows, **options), [])


def schema_of(config):
    return make_job(config).schema


def everything(samples):
    return samples.batch(np.arange(len(samples)))


def test_the_command_describes_each_column(tmp_path):
    rows = [
        row | {"patient_id": i, "note": f"seen {i}x", "zip": f"0{i % 3}", "kids": "0123+"[i % 5]}
        for i, row in enumerate(patients(60))
    ]
    path = tmp_path / "schema.json"
    command("schema", write_csv(tmp_path / "t.csv", rows), "--target", "risk", "--to", path)
    stored = json.loads(path.read_text())
    columns = {column["name"]: column for column in stored["columns"]}
    assert stored["target"] == {"name": "risk", "kind": "class", "classes": ["high", "low", "mild"]}
    assert {name: column["kind"] for name, column in columns.items()} == {
        **dict.fromkeys(["age", "weight", "cost"], "number"),
        **dict.fromkeys(["city", "zip", "kids"], "category"),
        **dict.fromkeys(["patient_id", "note"], "ignored"),
    }
    weights = [float(row["weight"]) for row in rows if row["weight"]]
    assert columns["weight"]["mean"] == round(statistics.fmean(weights))
    assert columns["weight"]["std"] == round(statistics.pstdev(weights))
    assert columns["city"]["categories"] == ["Köln", "Lyon", "Oslo"]


def test_whole_numbers_with_few_values_are_classes_unless_told_otherwise(tmp_path):
    table = table_of(tmp_path, [{"x": i, "y": ["2", "10", "1.0", "1"][i % 4]} for i in range(40)])
    assert infer(table, "y").classes == ("1", "2", "10")
    assert infer(table, "y", regress=True).target.mean == round(3.5)
    assert infer(table, "x").target.kind == "number"
    assert infer(table, "y", categories=["x"]).columns[0].kind == "category"


def test_the_order_of_rows_and_columns_leaves_the_digest_alone(tmp_path):
    rows = list(patients(50))
    first = infer(table_of(tmp_path, rows), "cost")
    second = infer(table_of(tmp_path, rows[::-1], columns=list(rows[0])[::-1]), "cost")
    older = infer(table_of(tmp_path, [row | {"age": row["age"] + 20} for row in rows]), "cost")
    assert first.digest() == second.digest() != older.digest()


def test_a_row_becomes_scaled_numbers_gap_marks_and_one_hot_categories(tmp_path):
    number = {"name": "x", "kind": "number", "mean": 10, "std": 2}
    category = {"name": "c", "kind": "category", "categories": ["a", "b"], "buckets": 2}
    schema = Schema(target=number | {"name": "y"}, columns=[category, number])
    rows = [(14, "B"), ("", "NA"), (1010, "new"), (8, "d")]
    table = table_of(tmp_path, [{"x": x, "c": c} for x, c in rows])
    expected = [
        [2, 0, 0, 0, 1, 0, 0],
        [0, 1, 1, 0, 0, 0, 0],
        [5 + np.log(496), 0, 0, 0, 0, 0, 1],  # the CRC-32 of "new" is odd, and that of "d" even
        [-1, 0, 0, 0, 0, 1, 0],
    ]
    np.testing.assert_allclose(encoding.features(table, schema)[np.arange(4)], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2"),
        ('"format": 1', '"format": 1, "format": 1', "'format' is listed 2 times"),
        ('"kind": "number"', '"kind": "numbr"', "columns.0: .*numbr"),
        ('"std": ', '"std": -', "columns.0.number.std: .*greater than 0"),
        ('"Lyon"', '"OSLO"', "category 'oslo' is listed 2 times"),
        ('"name": "age"', '"name": "risk"', "column 'risk' is listed 2 times"),
        ("]\n}", "],\n}", "not valid JSON.*line"),
    ],
)
def test_a_slip_in_an_edited_schema_is_named(tmp_path, old, new, message):
    path = tmp_path / "schema.json"
    infer(table_of(tmp_path, patients(30)), "risk").save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"schema.json: .*{message}"):
        Schema.load(path)


def test_one_file_is_divided_and_a_fifth_of_each_part_held_out(tmp_path):
    path = write_csv(tmp_path / "t.csv", [{"x": i % 7, "y": i} for i in range(150)])
    config = Config(dataset=str(path), target="y", nodes=3)
    shards, target = make_job(config).shards(range(3)), schema_of(config).target
    assert [(len(train), len(test)) for train, test in shards] == [(40, 10)] * 3
    seen = [everything(part)[1] * target.std + target.mean for shard in shards for part in shard]
    assert sorted(np.concatenate(seen).round()) == list(range(150))
    assert everything(make_job(config).shards([2])[0][0])[1].equal(everything(shards[2][0])[1])


def test_a_site_may_lack_a_class_or_a_category(tmp_path):
    write_csv(tmp_path / "site-0.csv", patients(40, cities=["Lyon"]))
    write_csv(tmp_path / "site-1.csv", patients(90), ["cost", "risk", "city", "weight", "age"], ";")
    test = write_csv(tmp_path / "test.csv", patients(7))
    files = str(tmp_path / "site-{rank}.csv")
    config = Config(dataset=files, target="risk", nodes=2, test_data=test)
    assert schema_of(config).classes == ("high", "low", "mild")
    (small, shared), (large, _) = make_job(config).shards(range(2))
    assert (len(small), len(large), len(shared)) == (40, 90, 7)
    assert set(everything(small)[1].tolist()) == {1, 2}
    with pytest.raises(InputError, match=r"test.csv, row \d+, column 'risk': unknown class 'high'"):
        make_job(config.replace(classes="low,mild")).shards(range(2))


def test_flags_that_contradict_the_schema_are_refused(tmp_path):
    infer(table_of(tmp_path, patients(30)), "risk").save(tmp_path / "s.json")
    options = {"dataset": str(tmp_path / "t.csv"), "schema": tmp_path / "s.json"}
    assert schema_of(Config(**options)).target.name == "risk"
    for changes, message in [
        ({"target": "cost"}, "--target is cost, but .* has risk"),
        ({"classes": "low,mild,high"}, "--classes is low,mild,high, but"),
    ]:
        with pytest.raises(InputError, match=message):
            schema_of(Config(**options | changes))


def test_dates_count_in_days_and_the_schema_keeps_their_order(tmp_path):
    rows = [
        {"seen": "1970-01-11", "born": "03/04/1970", "sum": "1.234.567", "y": "a"},
        {"seen": "1970/01/31 12:00", "born": "13/04/1970", "sum": "2.000.000", "y": "b"},
    ]
    schema = infer(table_of(tmp_path, rows * 5), "y")
    born, seen, total = schema.columns
    assert (seen.kind, seen.mean, total.kind, born.mean) == ("date", 20, "number", 97)
    assert encoding.features(table_of(tmp_path, rows[:1]), schema).numbers[0, 0] == -1
    later = encoding.EncodedFile(
        table_of(tmp_path, [r | {"seen": "1999-01-01"} for r in rows] * 9), schema
    )
    assert [each.spoils for each in later.disagreements if each.column == "seen"] == [False]


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("PatientID", lambda i: 7919 * (i // 3) % 1000, "ignored"),
        ("lfd", lambda i: i + 1, "ignored"),
        ("Fall", lambda i: 4 * (7 * i % 120) + 5000, "ignored"),
        ("ref", lambda i: 2_000_000 + i * i * 37, "ignored"),
        ("ticket", lambda i: "PC " * (i % 4 == 0) + str(977 * i), "ignored"),
        ("income", lambda i: 9000 + i * i * 37, "number"),
        ("season", lambda i: f"20{19 + i % 3}-{20 + i % 3}", "category"),
        ("year", lambda i: 1900 + i, "number"),
        ("age", lambda i: i // 2, "number"),
        ("paid", lambda i: i + 0.5, "number"),
    ],
)
def test_identifiers_are_ignored_however_they_are_named(tmp_path, name, value, kind):
    rows = [{name: value(i), "zz": i % 7, "y": int(i < 60)} for i in range(120)]
    assert infer(table_of(tmp_path, rows), "y").columns[0].kind == kind


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["AA", "Aa", "aa"], ("AA", "Aa", "aa")),
        (["N", "F", "T"], ("F", "N", "T")),
        (["m²", "m2"], ("m2", "m²")),
        (["EU", "NA", ""], ("EU", "NA")),
        (["Male", "male", "female", "NA", ""], ("female", "Male")),
        (["yes", "TRUE", "yes", "no", "N", "no"], ("no", "yes")),
    ],
)
def test_values_are_merged_only_if_they_mean_the_same(tmp_path, values, expected):
    table = table_of(tmp_path, [{"c": c, "y": i % 2} for i, c in enumerate(values * 20)])
    schema = infer(table, "y")
    assert schema.columns[0].categories == expected
    assert set(encoding.features(table, schema).places[:, 0]) - {0} == {
        *range(1, len(expected) + 1)
    }


def test_a_large_table_is_described_from_a_sample_that_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "SAMPLE", 300)
    rng = np.random.default_rng(0)
    rows = [
        {
            "often": round(rng.normal(50, 5), 2),
            "seldom": round(rng.normal(900, 50), 1) if i % 100 == 7 else "",
            "town": "".join(chr(97 + int(digit)) for digit in f"{i % 1000:04}"),
            "y": "rare" if i < 5 else "ab"[i % 2],
        }
        for i in range(4000)
    ]
    schema = infer(table_of(tmp_path, rows), "y")
    often, seldom, town = schema.columns
    assert (often.mean, seldom.mean) == pytest.approx((50, 900), rel=0.03)
    assert town.kind == "category" and schema.classes == ("a", "b", "rare")


@pytest.mark.parametrize("seed", range(5))
def test_the_held_out_rows_have_each_class_in_its_share(tmp_path, seed):
    rows = [{"x": i % 9, "y": "a" if i < 5 else "b" if i < 35 else "c"} for i in range(105)]
    config = Config(
        dataset=str(write_csv(tmp_path / "t.csv", rows)), target="y", nodes=1, seed=seed
    )
    ((_, test),) = make_job(config).shards([0])
    assert everything(test)[1].bincount().tolist() == [1, 6, 14]


def test_a_rare_class_may_be_a_misspelling(tmp_path):
    rows = list(patients(100))
    with pytest.raises(InputError, match=r"row 102, column 'risk': the class 'lwo'.* misspelt"):
        infer(table_of(tmp_path, [*rows, rows[0] | {"risk": "lwo"}]), "risk")


def test_a_schema_without_a_target_leaves_the_choice_to_the_run(tmp_path):
    rows = [row | {"ill": i % 2, "say": f"note {i}"} for i, row in enumerate(patients(60))]
    table, path = table_of(tmp_path, rows), tmp_path / "s.json"
    command("schema", table.path, "--to", path)

    def chosen(**options):
        return schema_of(Config(dataset=str(table.path), schema=path, **options))

    assert chosen(target="ill") == infer(table, "ill")
    assert chosen(target="cost").target == infer(table, "cost").target
    assert chosen(target="risk", classes="low,mild,high,dire").classes[-1] == "dire"
    assert chosen(target="risk", text="say", model="hf://any") == infer(table, "risk", "say")
    for options, message in [({}, "names no target"), ({"target": "say"}, "not describe say")]:
        with pytest.raises(InputError, match=message):
            chosen(**options)
