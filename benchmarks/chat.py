"""Instruction tuning with LoRA: speed and memory, against TRL's trainer and a plain peft loop."""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import Options, peak_at_exit, run_nodes, scratch, simulate
from benchmarks.results import MB, Result, Row, Setup

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("the", "film", "was", "rather", "and", "its", "end", "very", "cast", "story")


class Rival(NamedTuple):
    seconds: float
    tokens: int
    peak_bytes: int


def measure(setup: Setup) -> Result:
    with scratch() as folder:
        for rank in range(2):
            _write_chats(folder / f"{rank}.jsonl", setup.pick(64, 4), rank)
        job = {"model": MODEL, "dataset": f"{folder}/{{rank}}.jsonl", "lora": 8, "batch_size": 4}
        job |= {"threads": 1, "device": setup.device}
        trl, peft = (_rival(name, job, folder) for name in ("trl", "peft"))
        assert trl.tokens == peft.tokens
        job |= {"test_data": _write_chats(folder / "test.jsonl", 8, 2), "rounds": 1}
        one = simulate(job | {"nodes": 1})  # under a rule that holds no rows out
        job |= {"rule": "peerguard", "settle": 0, "compare_alone": False}
        node = max(run_nodes(2, job).peak_bytes)
    seconds, (peak,) = one.honest_records[0]["seconds"]["train"], one.peak_bytes
    rows = [
        Row(
            "SmolLM2-135M with LoRA, against TRL's `SFTTrainer`",
            f"{trl.tokens / seconds:.0f} answer tokens a second: {trl.seconds / seconds:.2f}×; "
            f"{peak / MB:,.0f} MB: {peak / trl.peak_bytes:.2f}×",
        ),
        Row(
            "the peak of a node with a neighbour, under `peerguard`, against a plain peft loop",
            f"{node / MB:,.0f} MB: {node / peft.peak_bytes:.2f}×",
        ),
    ]
    ours = {"seconds": seconds, "peak_bytes": peak, "node_peak_bytes": node}
    return Result(rows, {"peerfl": ours, "trl": trl._asdict(), "peft": peft._asdict()})


def _rival(name: str, job: Options, folder: Path) -> Rival:
    command = [sys.executable, "-m", "benchmarks.chat_rivals", name, json.dumps(job)]
    with (log := folder / "log.txt").open("w") as output:
        peak = peak_at_exit(subprocess.Popen(command, stdout=output, stderr=output), log)
    seconds, tokens = json.loads(log.read_text().splitlines()[-1])
    return Rival(seconds, tokens, peak)


def _write_chats(path: Path, count: int, seed: int) -> Path:
    """Each prompt and each answer has 5 to 100 words."""
    draw = random.Random(seed)

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(5, 100)))}]

    rows = ({"prompt": turn("user"), "completion": turn("assistant")} for _ in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
