"""Instruction data in each format, and what is refused."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from peerfl import Config, InputError
from peerfl.data.chat.file import ChatFile
from peerfl.jobs import make_job
from tests.support.chats import TEMPLATE, chat_model, learner_on, pairs, talk, write_jsonl
from tests.support.tables import command, write_csv

ASKED, ANSWER = "Add up.\n\n2 and 2", "4"
FORMATS = {
    "messages": {"messages": talk(ASKED, ANSWER), "id": 7},
    "parts": {"messages": talk(*([{"type": "text", "text": t}] for t in (ASKED, ANSWER)))},
    "pair": {"Prompt": ASKED, "Completion": 4},
    "pair of lists": {"prompt": talk(ASKED), "completion": talk(ASKED, ANSWER)[1:]},
    "alpaca": {"instruction": "Add up.", "input": "2 and 2", "output": ANSWER, "text": "all of it"},
    "no input": {"instruction": ASKED, "input": "", "output": ANSWER},
    "dolly": {"instruction": "Add up.", "context": "2 and 2", "response": ANSWER},
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]
    },
}


def read(path):
    return ChatFile(path, Config())


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_conversation(tmp_path, name, suffix):
    path, rows = tmp_path / f"t{suffix}", [FORMATS[name]] * 3
    if suffix == ".parquet":
        write_table(pa.Table.from_pylist(rows), path)
    elif suffix == ".csv":
        flat = {k: json.dumps(v) if isinstance(v, list) else v for k, v in rows[0].items()}
        write_csv(path, [flat] * 3)
    elif suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        write_jsonl(path, rows)
    assert [each.messages for each in read(path).conversations] == [talk(ASKED, ANSWER)] * 3


def test_no_schema_is_made_of_the_answers(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", pairs(30))
    assert "needs no schema" in command("schema", path, status=2)


def test_no_field_of_a_prompt_is_lost(tmp_path):
    row = {"instruction": "a", "context": "b", "input": "c", "output": "d", "history": [["e", "f"]]}
    write_jsonl(path := tmp_path / "t.jsonl", [row])
    assert read(path).conversations[0].messages == talk("e", "f", "a\n\nb\n\nc", "d")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "not a list"),
        (["hello", "there"], "message 1 is not an object"),
        ([*talk("a"), {"role": "robot", "content": "b"}], "message 2 needs one of the roles"),
        ([*talk("a"), {"content": "b"}], "message 2 needs one of the roles"),
        ([*talk("a"), {"role": "assistant"}], "message 2 has no text"),
        (talk([{"type": "image"}], "b"), "message 1 has no text"),
        (talk("a"), "no answer"),
        (talk("a", "b")[1:], "no turn of the user"),
        ([], "no turn of the user"),
        (None, "no prompt"),
    ],
)
def test_a_malformed_conversation_is_named(tmp_path, messages, cause):
    write_jsonl(path := tmp_path / "t.jsonl", [FORMATS["messages"], {"messages": messages}])
    with pytest.raises(InputError, match=f"t.jsonl, row 2: .*{cause}"):
        read(path)


@pytest.mark.slow
def test_what_is_cut_or_lost_is_counted(tmp_path):
    long, model = "poor " * 12, chat_model(tmp_path / "m")
    odd = [("poor", long)] * 2 + [(long, "poor")] * 3 + [("poor", " "), ("poor", "{")]
    rows = [*pairs(10), *({"prompt": a, "completion": b} for a, b in odd)]
    path = write_jsonl(tmp_path / "t.jsonl", rows)
    job = ["check", "--dataset", path, "--model", model, "--nodes", 1, "--max-length"]
    said = command(*job, 10)
    assert "16 conversations, 2 are cut at 10 tokens (--max-length), and 3 more lose" in said
    assert "left out 1 of t.jsonl without an answer (row 16)" in said
    assert "16 conversations, 1 have answers with signs that the model lacks" in said
    assert "no answer begins within 3 tokens" in command(*job, 3, status=2)


@pytest.mark.slow
def test_the_templates_own_objection_names_the_row(tmp_path):
    strict = "{{ raise_exception('no system') if messages[0].role == 'system' else '' }}" + TEMPLATE
    path = write_jsonl(tmp_path / "t.jsonl", [*pairs(2), {**next(pairs(1)), "system": "Be kind."}])
    with pytest.raises(InputError, match=r"row 3: .*no system"):
        learner_on(path, chat_model(tmp_path / "m", template=strict))


@pytest.mark.slow
def test_a_column_of_text_can_still_be_chosen(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [each | {"text": "poor"} for each in pairs(4)])
    model = chat_model(tmp_path / "m")
    for text, labels in {None: [-100] * 4, "text": [5, 2]}.items():
        learner = learner_on(path, model, text=text)
        assert learner.train_data.batch(np.array([0]))[1][0, :4].tolist() == labels


@pytest.mark.slow
def test_sites_must_share_a_template_but_not_a_format(tmp_path):
    def digest(name, row, template):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [row])
        model = chat_model(tmp_path / name, template=template)
        return make_job(Config(dataset=path, model=model)).digest()

    ours = digest("a", FORMATS["pair"], TEMPLATE)
    assert ours == digest("b", FORMATS["messages"], TEMPLATE)
    assert ours != digest("c", FORMATS["pair"], None)
    assert ours != digest("d", {"text": "poor"}, TEMPLATE)
