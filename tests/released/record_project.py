"""How data/project and the copy of the manual were written. The tests do not run this.

    python record_project.py CHECKOUT

CHECKOUT is commit 9c1e6f0, and must be on PYTHONPATH. The project is made in /tmp/project, since
0.1.0 stores absolute paths.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from datetime import timedelta
from pathlib import Path
from unittest import mock

import click
import torch
import transformers
import yaml
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers

import peerfl
from peerfl.cli import main
from peerfl.config import NAMED

DATA, PROJECT = Path(__file__).resolve().with_name("data"), Path("/tmp/project")
CUES = {"awful": "bad", "poor": "bad", "great": "good", "fine": "good"}
MEMBERS = ("test-alpha", "test-beta")


def command(line):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def write(name, values):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface():
    context = click.Context(main)
    verbs = {verb: main.get_command(context, verb) for verb in main.list_commands(context)}
    flags = {
        verb: [flag for p in each.params for flag in p.opts + p.secondary_opts if flag[0] == "-"]
        for verb, each in verbs.items()
    }
    write("flags", flags)
    write("defaults", peerfl.Config().model_dump(mode="json"))
    write("names", {key: list(names) for key, names in NAMED.items()})


def record_manual(checkout):
    """Its blocks of code, by language and then by page and position."""
    blocks = {"sh": {}, "python": {}, "yaml": {}}
    for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]:
        for language, found in blocks.items():
            for i, code in enumerate(
                re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
            ):
                found[f"{page.stem}-{i}"] = code
    for language, found in blocks.items():
        write(f"manual-{language}", found)
    (DATA / "examples").mkdir(exist_ok=True)
    for example in checkout.glob("examples/*.py"):
        shutil.copyfile(example, DATA / "examples" / example.name)


def record_table():
    for name, rows in {"ours": 200, "new": 20}.items():
        table = subprocess.check_output([sys.executable, DATA / "examples/patients.py", name])
        Path(f"{name}.csv").write_bytes(b"\n".join(table.splitlines()[: rows + 1]) + b"\n")
    command("schema ours.csv --target risk --classes low,mild,high --to schema.json")
    job = {"dataset": "ours.csv", "schema": "schema.json", "rounds": 2, "threads": 1}
    Path("run.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    command("simulate run.yaml --nodes 2 --out runs/table")
    command("export runs/table --to exports/table")
    command("predict exports/table new.csv --to predictions/table.csv")


def record_lora():
    words = ["<unk>", "<pad>", *CUES]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "model_max_length": 16}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained("base")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": len(words)}
    torch.manual_seed(0)
    config = transformers.BertConfig(**sizes, pad_token_id=1, initializer_range=0.3)
    transformers.BertModel(config).save_pretrained("base")
    rows = (f"{a} {b} {c},{CUES[a]}\n" for a in CUES for b in CUES for c in CUES)
    Path("reviews.csv").write_text("Review,Mood\n" + "".join(rows))
    command(
        "simulate --model hf://./base --dataset reviews.csv --text Review --target Mood --lora 2 "
        "--lr 0.02 --batch-size 8 --nodes 2 --rounds 2 --threads 1 --out runs/lora"
    )
    command("export runs/lora --to exports/lora")
    command("predict exports/lora reviews.csv --to predictions/lora.csv")


def record_members():
    rows = [{"name": name, "certificate": f"keys/{name}.pem"} for name in MEMBERS]
    rows[0]["address"] = "127.0.0.1:29400"
    Path("members.yaml").write_text(yaml.safe_dump({"members": rows}, sort_keys=False))
    # So that the tests do not depend on the date.
    validity = {"CLOCK_SKEW": timedelta(days=3650), "LIFETIME": timedelta(days=36500)}
    with mock.patch.multiple("peerfl.network.keys", **validity):
        for name in MEMBERS:
            command(f"keygen --name {name} --to keys")
    Path("net.py").write_text(
        "from torch import nn\n\n\ndef model():\n    return nn.Linear(43, 3)\n"
    )
    node = "-m peerfl node run.yaml --members members.yaml --key keys/{0}.key --out runs/{0}"
    node += " --model net.py:model"
    nodes = [subprocess.Popen([sys.executable, *node.format(name).split()]) for name in MEMBERS]
    assert [each.wait() for each in nodes] == [0, 0]
    command("export runs/test-alpha --to exports/test-alpha")
    command(
        "predict exports/test-alpha new.csv --model net.py:model --to predictions/test-alpha.csv"
    )
    Path("keys/README").write_text("These keys are public, and only for tests.\n")


if __name__ == "__main__":
    record_interface()
    record_manual(Path(sys.argv[1]))
    (PROJECT / "predictions").mkdir(parents=True)
    with chdir(PROJECT):
        record_table()
        record_lora()
        record_members()
    # Pages and all but the last checkpoints are large, and are not read again.
    unread = shutil.ignore_patterns("*.html", "checkpoint-1.*", ".lock", "__pycache__")
    shutil.copytree(PROJECT, DATA / "project", ignore=unread)
    shutil.rmtree(PROJECT)
