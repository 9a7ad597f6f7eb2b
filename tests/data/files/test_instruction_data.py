"""Answers and conversations are refused, not trained on as classes or as raw JSON."""

import json

import pytest

from tests.support.tables import DISTILGPT2, command, write_csv

TURNS = [[{"role": "user", "content": f"it's question {i}"}] for i in range(30)]


def refusal(path, *options):
    out = path.parent / "run"
    flags = ["--model", f"hf://{DISTILGPT2}", "--nodes", 2, "--out", out, *options]
    message = command("simulate", "--dataset", path, *flags, status=2)
    assert not out.exists()
    return message


def write(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        spell = json.dumps if path.stem == "json" else str
        write_csv(path, [{name: spell(cell) for name, cell in row.items()} for row in rows])
    return path


@pytest.mark.slow
def test_free_text_is_no_target(tmp_path):
    rows = [{"prompt": f"question {i}", "completion": f"answer {i}"} for i in range(60)]
    path, flags = write(tmp_path / "t.jsonl", rows), ["--text", "prompt", "--target", "completion"]
    for message in (refusal(path, *flags), command("schema", path, *flags, status=2)):
        assert "instruction data" in message and "answer 1" not in message


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "json.csv", "python.csv"])
@pytest.mark.parametrize("cells", [TURNS, [turns[0] for turns in TURNS], [["a", "b"]] * 30])
def test_lists_and_objects_are_neither_text_nor_classes(tmp_path, name, cells):
    path = write(tmp_path / name, [{"messages": c, "y": i % 2} for i, c in enumerate(cells)])
    for flags in (["--text", "messages", "--target", "y"], ["--target", "messages"]):
        assert "lists or objects" in command("schema", path, *flags, status=2)


@pytest.mark.slow
def test_a_language_model_does_not_train_on_raw_conversations(tmp_path):
    path = write(tmp_path / "t.jsonl", [{"messages": turns} for turns in TURNS])
    assert "instruction data" in refusal(path, "--text", "messages")


def test_text_may_have_brackets(tmp_path):
    texts = ["[1] is cited [twice]", "{name} said {what}", "[laughs]", "12", '{"a": 1}']
    path = write_csv(tmp_path / "t.csv", [{"say": texts[i % 5], "y": i % 2} for i in range(30)])
    assert '"text": "say"' in command("schema", path, "--text", "say", "--target", "y")
