"""The job of `chat.py` without peerfl: `python -m benchmarks.chat_rivals NAME JSON`.

Prints the seconds of training, and the answer tokens.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Job = dict[str, Any]


def with_trl(job: Job, model: Any, tokenizer: Any, rows: list[Any]) -> tuple[float, int]:
    """With its batching by length, and without the checkpointing that it has by default."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            per_device_train_batch_size=job["batch_size"],
            num_train_epochs=1,
            train_sampling_strategy="group_by_length",
            gradient_checkpointing=False,
            bf16=False,
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=job["device"] == "cpu",
        )
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        seconds = trainer.train().metrics["train_runtime"]
    return seconds, sum(token != -100 for row in trainer.train_dataset for token in row["labels"])


def with_peft(job: Job, model: Any, tokenizer: Any, rows: list[Any]) -> tuple[float, int]:
    size, tokens, begun = job["batch_size"], 0, time.perf_counter()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    model.to(job["device"]).train()
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        talks = [row["prompt"] + row["completion"] for row in some]
        batch = tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt")
        labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
        for own, row in zip(labels, some, strict=True):
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
            own[: len(prompt["input_ids"])] = -100
        model(**batch.to(model.device), labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tokens += int((labels != -100).sum())
    return time.perf_counter() - begun, tokens


def main(name: str, settings: str) -> None:
    job = json.loads(settings)
    torch.set_num_threads(job["threads"])
    source, rank = job["model"].removeprefix("hf://"), job["lora"]
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    rows = list(map(json.loads, Path(job["dataset"].format(rank=0)).read_text().splitlines()))
    train = {"trl": with_trl, "peft": with_peft}[name]
    model, tokenizer = peft.get_peft_model(base, adapters), AutoTokenizer.from_pretrained(source)
    print(json.dumps(train(job, model, tokenizer, rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
