"""Nothing that is written for sharing shows a few rows, or one person's many."""

import json
import random
import statistics

import pytest

import peerfl
from peerfl.errors import InputError
from peerfl.results.failures import record_failure
from peerfl.results.folder import NodeFolder
from tests.support.tables import command, patients, read_csv, write_csv

BRIEF = {"nodes": 2, "rounds": 1, "threads": 1}
SPELLINGS = {
    "email": lambda word, number: f"{word}@example.org",
    "PatientID": lambda word, number: number,
    "name": lambda word, number: word,
    "seen": lambda word, number: f"{word.title()} {word[::-1].title()}",
    "ref": lambda word, number: f"K-{number}",
    "who": lambda word, number: word,
}


def schema_of(folder, rows, *options):
    path = folder / "schema.json"
    path.unlink(missing_ok=True)
    command("schema", write_csv(folder / "t.csv", rows), *options, "--to", path)
    return json.loads(path.read_text())


def column(schema, name):
    return next(each for each in schema["columns"] if each["name"] == name)


def word(rng):
    return "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=9))


def visits(seed, secret):
    """The seed lays the table out. `secret` draws what only one person, or a few rows, hold."""
    rng, own = random.Random(seed), random.Random(secret)
    label = list(SPELLINGS)[seed % len(SPELLINGS)]
    count, usual, many = rng.choice([12, 40, 90]), rng.choice([3, 12]), rng.choice([12, 30, 200])
    rows, canaries = [], []

    def canary():
        canaries.append(word(own))
        return canaries[-1]

    def large():
        return round(own.uniform(1e6, 1e9), 2)

    for person, age in enumerate(rng.sample(range(5, 100), count)):
        gift, illness = large(), canary()
        who = SPELLINGS[label](canary(), 1000 + person)
        for _ in range(usual if person else many):
            rows.append(
                {
                    label: who,
                    "age": age,
                    "ward": rng.choice(["east", "west"]),
                    "illness": rng.choice(["flu", "cold"]) if person else illness,
                    "donation": "" if person else gift,
                    "debt": 0 if person else gift,
                    "income": round(rng.gauss(3000, 500)) if person else large(),
                    "cost": round(rng.gauss(80, 9), 1) if person else gift,
                    "note": "none",
                    "height": round(rng.gauss(170, 9), 1),
                    "died": "",
                    "risk": rng.choice(["low", "high"]),
                }
            )
    note = canary()
    for row in rng.sample(rows, 2):
        row |= {"note": note, "height": large(), "died": f"{own.randint(1950, 2020)}-03-04"}
    return rows, canaries


# In the last two, one person has most of the rows, under a name that does not look like one.
@pytest.mark.parametrize("seed", [*range(24), 59, 119])
def test_the_schema_is_the_same_whatever_a_few_people_hold(tmp_path, seed):
    options = [["--target", "risk"], ["--target", "cost"], [], ["--categories", "donation"]]
    (rows, canaries), (others, _) = visits(seed, 1), visits(seed, 2)
    schema = schema_of(tmp_path, rows, *options[seed // 6 % 4])
    assert schema == schema_of(tmp_path, others, *options[seed // 6 % 4])
    assert not [each for each in canaries if each in json.dumps(schema).lower()]
    assert column(schema, "ward")["categories"] == ["east", "west"]
    assert column(schema, "height")["mean"] == pytest.approx(170, abs=10)
    assert column(schema, "income")["mean"] == pytest.approx(3000, abs=500)


@pytest.mark.parametrize("count", [1, 3])
def test_the_rows_of_under_five_patients_show_nothing(tmp_path, count):
    people = [("rabies", 71_000), ("flu", 38_000), ("gout", 52_000)][:count]
    rows = [
        {"patient_id": i + 1, "illness": illness, "pay": pay, "y": visit % 2}
        for i, (illness, pay) in enumerate(people)
        for visit in range(30)
    ]
    schema = schema_of(tmp_path, rows, "--target", "y")
    assert column(schema, "illness")["categories"] == []
    assert (column(schema, "pay")["mean"], column(schema, "pay")["std"]) == (0, 1)


def test_neither_a_run_nor_its_export_holds_a_canary(tmp_path):
    rows, canaries = visits(0, 1)
    table = write_csv(tmp_path / "t.csv", rows)
    run = tmp_path / "shared" / "run"
    peerfl.simulate(dataset=str(table), target="risk", out=run, **BRIEF)
    command("export", run, "--to", tmp_path / "shared" / "model")
    files = [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]
    assert sum(path.name == "schema.json" for path in files) == 2
    written = b"".join(path.read_bytes() for path in files)
    secrets = [*canaries, "example.org", str(rows[0]["donation"])]
    assert not [each for each in secrets if each.encode() in written]


def test_a_run_whose_schema_lists_people_exports_only_by_force(tmp_path):
    rows = [row | {"from": f"p{i % 20}@example.org"} for i, row in enumerate(patients(60))]
    schema = schema_of(tmp_path, rows, "--target", "risk")
    column(schema, "from")["categories"] = ["p0@example.org", "p1@example.org"]
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    files = {"dataset": str(tmp_path / "t.csv"), "schema": tmp_path / "schema.json"}
    run, to = peerfl.simulate(**files, out=tmp_path / "run", **BRIEF).out, tmp_path / "model"
    assert "lists people in 'from'" in command("export", run, "--to", to, status=2)
    assert not to.exists()
    command("export", run, "--to", to, "--force")
    assert json.loads((to / "schema.json").read_text()) == schema


@pytest.mark.parametrize(
    ("name", "listed", "status"),
    [
        ("contact", ["cellular", "telephone", "unknown"], 0),
        ("doctor", ["Ann Lee", "Bo Li"], 2),
        ("last_name", ["lee", "li"], 2),
    ],
)
def test_a_few_kinds_of_contact_are_not_people(tmp_path, name, listed, status):
    rows = [row | {name: listed[i % 2]} for i, row in enumerate(patients(60))]
    schema = schema_of(tmp_path, rows, "--target", "risk", "--classes", "low,mild,high")
    column(schema, name)["categories"] = listed
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    files = {"dataset": str(tmp_path / "t.csv"), "schema": tmp_path / "schema.json"}
    run = peerfl.simulate(**files, out=tmp_path / "run", **BRIEF).out
    said = command("export", run, "--to", tmp_path / "model", status=status)
    assert ("lists people" in said) == bool(status)


@pytest.mark.parametrize("count", [20, 150, 600])
def test_two_schemas_that_differ_by_a_row_do_not_give_it_away(tmp_path, count):
    rng = random.Random(count)
    rows = [{"pay": round(rng.gauss(52_000, 9000)), "y": i % 2} for i in range(count)]
    pays = [row["pay"] for row in rows]

    def mean(rows):
        return column(schema_of(tmp_path, rows, "--target", "y"), "pay")["mean"]

    whole = mean(rows)
    guesses = [count * whole - (count - 1) * mean(rows[:i] + rows[i + 1 :]) for i in range(20)]
    errors = [abs(guess - pay) for guess, pay in zip(guesses, pays, strict=False)]
    blind = [abs(statistics.fmean(pays) - pay) for pay in pays[:20]]
    assert statistics.fmean(errors) > 0.8 * statistics.fmean(blind)


@pytest.mark.parametrize(
    ("change", "repeats"), [({"risk": "rabies"}, 4), ({"risk": "rabies", "patient": 0}, 30)]
)
def test_a_class_of_few_rows_or_people_must_be_declared(tmp_path, change, repeats):
    rows = [row | {"patient": i + 1} for i, row in enumerate(patients(90))]
    table = write_csv(tmp_path / "t.csv", rows + [row | change for row in rows[:repeats]])
    flags = ["--target", "risk"]
    refusal = command("simulate", "--dataset", table, *flags, "--out", tmp_path / "run", status=2)
    assert "'rabies'" in refusal and "--classes" in refusal and not (tmp_path / "run").exists()
    assert "--classes" in command("schema", table, *flags, status=2)
    assert "rabies" in command("schema", table, *flags, "--classes", "low,mild,high,rabies")


def test_a_target_that_names_people_or_rests_on_a_few_is_refused(tmp_path):
    rows = [{"x": i, "by": f"p{i % 3}@example.org", "gift": 77.5 * (i < 2)} for i in range(90)]
    assert "--classes" in command(
        "schema", write_csv(tmp_path / "t.csv", rows), "--target", "by", status=2
    )
    assert "too few rows" in command("schema", tmp_path / "t.csv", "--target", "gift", status=2)


def answers(folder, rows, new, **options):
    table, model = write_csv(folder / "t.csv", rows), folder / "model"
    options = BRIEF | {"rounds": 8, "lr": 0.01, "out": folder / "run"} | options
    command("export", peerfl.simulate(dataset=str(table), target="y", **options).out, "--to", model)
    command("predict", model, write_csv(folder / "new.csv", new), "--to", folder / "out.csv")
    return [row["prediction"] for row in read_csv(folder / "out.csv")]


def test_a_declared_rare_class_is_learnt(tmp_path):
    rows = [{"x": i % 20, "y": "ab"[i % 20 > 9]} for i in range(100)]
    rare = [{"x": -50 - i, "y": "c"} for i in range(4)]
    new = [{"x": 2}, {"x": 17}, {"x": -52}]
    assert answers(tmp_path, rows + rare, new, classes="a,b,c", nodes=1, local_epochs=5) == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.slow
def test_values_that_the_schema_withholds_are_still_learnt(tmp_path):
    rng = random.Random(0)
    towns = [{"town": word(rng), "y": rng.choice("ab")} for _ in range(40)]
    found = answers(tmp_path, towns * 12, towns)
    assert sum(row["y"] == answer for row, answer in zip(towns, found, strict=True)) >= 38
    assert towns[0]["town"] not in (tmp_path / "model" / "schema.json").read_text()


def test_a_few_withheld_values_never_share_a_bucket(tmp_path):
    """The checksums of these two are equal modulo 61."""
    cities = [{"city": "San Francisco", "y": "a"}, {"city": "El Paso", "y": "b"}]
    assert answers(tmp_path, cities * 50, cities) == ["a", "b"]


@pytest.mark.parametrize("options", [[], ["--target", "churn"]])
def test_the_unnamed_index_of_a_data_frame_leaves_its_header_alone(tmp_path, options):
    rows = [{"": i, "age": 20 + i, "churn": "stay" if i % 7 else "churn"} for i in range(70)]
    schema = schema_of(tmp_path, rows, *options)
    assert [each["name"] for each in [*schema["columns"], schema["target"]] if each] == [
        "age",
        "churn",
    ]


@pytest.mark.parametrize("options", [[], ["--target", "high"]])
@pytest.mark.parametrize("line", ["p{0}@example.org,{1}", "Ann {0},4{0}.5,{1}", "200{0}-01-02,{1}"])
def test_a_row_of_data_is_not_published_as_the_header(tmp_path, line, options):
    lines = [line.format(i % 10, ["high", "low"][i % 3 > 0]) for i in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert "look like data" in command("schema", tmp_path / "t.csv", *options, status=2)


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,total", "1990,2000,2010", "spam,size,7"])
def test_a_header_may_hold_numbers(tmp_path, header):
    first = ["spam", "ham"] if header.startswith("spam") else [3.5, 4.5]
    lines = [f"{first[i % 2]},{i},{i * 3}" for i in range(40)]
    (tmp_path / "t.csv").write_text("\n".join([header, *lines]))
    assert command("schema", tmp_path / "t.csv").count('"name"') == 3


FAULTS = {
    "a word among numbers": "x,y\n" + "".join(f"{i},{i % 2}\n" for i in range(40)) + "Ann O'Hara,1",
    "a rare class": "x,y\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in range(40)) + "1,O'Hara",
    "no header": "Ann O'Hara,41\nBo Li,52\n",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_quotes_a_cell_to_the_user_but_not_into_a_folder(tmp_path, fault):
    (tmp_path / "t.csv").write_text(FAULTS[fault])
    with pytest.raises(InputError, match="O'Hara") as refusal:
        peerfl.simulate(dataset=str(tmp_path / "t.csv"), target="y", out=tmp_path / "run", **BRIEF)
    node = NodeFolder(tmp_path, 0)
    node.path.mkdir()
    record_failure(node, refusal.value)
    assert "t.csv" in node.error.read_text() and "Hara" not in node.error.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["simulate", "run"])
def test_a_sweep_keeps_where_a_bad_cell_is_but_not_what_it_holds(tmp_path, mode):
    (tmp_path / "t.csv").write_text(FAULTS["a word among numbers"])
    (tmp_path / "grid.yaml").write_text(f"dataset: t.csv\ntarget: y\nnodes: 2\nmode: {mode}\n")
    command("sweep", tmp_path / "grid.yaml", "--out", tmp_path / "out", status=1)
    assert "row 42, column 'x'" in read_csv(tmp_path / "out" / "results.csv")[0]["error"]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [path for path in files if b"Hara" in path.read_bytes()]
