"""The exchange inside TRL's SFTTrainer, with LoRA. Of two nodes, each knows two floors.

torchrun --nproc_per_node 2 examples/sft.py [MODEL]
"""

import os
import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from peerfl.hf import PeerCallback, own_process

NAME = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOORS = ["first", "second", "third", "fourth"]

rank, nodes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
chats = [
    {
        "prompt": [{"role": "user", "content": f"Where is room {level}{door:02}?"}],
        "completion": [{"role": "assistant", "content": f"On the {floor} floor."}],
    }
    for door in range(40)
    for level, floor in enumerate(FLOORS, 1)
]
tested, trained = chats[:8], chats[8:]
callback = PeerCallback(steps_per_round=4)

with tempfile.TemporaryDirectory() as folder:
    with own_process():
        arguments = SFTConfig(
            folder,
            max_steps=12,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            eval_strategy="steps",
            eval_steps=4,
            save_strategy="no",
            disable_tqdm=True,
            bf16=torch.cuda.is_available(),  # TRL's default, which is slow on most CPUs
            gradient_checkpointing=False,
        )
        torch.manual_seed(0)  # the adapters, which SFTTrainer adds, must start the same everywhere
        trainer = SFTTrainer(
            NAME,
            arguments,
            train_dataset=Dataset.from_list(trained[rank::nodes]),
            eval_dataset=Dataset.from_list(tested),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            callbacks=[callback],
        )
    trainer.train()

for record in callback.records:
    print(
        f"node {rank}, round {record['round']}: loss {record['loss']:.4f}, mixed {record['mixed']}"
    )
