"""The Trainer callback inside TRL's SFTTrainer, on real processes."""

import re

import pytest
import torch

from tests.support.checkpoints import WORDS, checkpoint
from tests.support.harness import ROOT, TORCHRUN, free_port, preload
from tests.test_peer import together

preload("transformers.trainer")
SAID = "user assistant Where is room On the floor. first second third fourth"
TEMPLATE = (
    "{% for each in messages %}{{ each.role }} {{ each.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
LOGGED = ("loss", "entropy", "mean_token_accuracy", "num_tokens")


@pytest.fixture
def chat_model(tmp_path):
    words, folder = [*WORDS, *SAID.split()], tmp_path / "chat"
    tokenizer = {"words": words, "chat_template": TEMPLATE}
    checkpoint(folder, head="ForCausalLM", tokenizer=tokenizer, vocab_size=len(words))
    return folder


def test_the_example_learns_and_mixes(bench, chat_model):
    torchrun = [*TORCHRUN, "--nproc_per_node=2", f"--master-port={free_port()}"]
    output = bench.run([*torchrun, ROOT / "examples" / "sft.py", chat_model])
    for rank in range(2):
        found = re.findall(rf"node {rank}, round \d: loss ([\d.]+), mixed \[{1 - rank}\]", output)
        assert len(found) == 3 and float(found[-1][:6]) < float(found[0][:6])


def _train(model, folder, word, answer, callbacks):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    chats = [
        {
            "prompt": [{"role": "user", "content": "Where is room" + f" {word}" * count}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for count in range(8)
    ]
    steps = {"max_steps": 20, "logging_steps": 5, "save_strategy": "no", "disable_tqdm": True}
    arguments = SFTConfig(folder, learning_rate=0.03, use_cpu=True, bf16=False, **steps)
    torch.manual_seed(0)
    adapters = LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    data = Dataset.from_list(chats)
    trainer = SFTTrainer(
        str(model), arguments, train_dataset=data, peft_config=adapters, callbacks=callbacks
    )
    trainer.train()
    return [{key: logs[key] for key in LOGGED} for logs in trainer.state.log_history[:-1]]


def _train_beside_a_liar(rank, options):
    from peerfl.hf import PeerCallback

    answer = "awful awful poor poor" if rank == 2 else "On the first floor."
    job = options.pop("model"), options.pop("folder"), ("great", "plain", "usual")[rank], answer
    callback = PeerCallback(steps_per_round=10, **options)
    logs = _train(*job, [callback])
    return [record["mixed"] for record in callback.records], logs, _train(*job, [])


def test_the_default_rule_refuses_wrong_answers_and_leaves_the_logs_alone(bench, chat_model):
    results = together(bench, _train_beside_a_liar, 3, model=chat_model, folder=bench.folder)
    for rank, (mixed, logs, alone) in enumerate(results[:2]):
        assert 1 - rank in mixed[0] and mixed[1] == [1 - rank]
        assert logs[:2] == alone[:2]  # until the first mix
        assert [each["num_tokens"] for each in logs] == [each["num_tokens"] for each in alone]
