"""The exchange inside transformers.Trainer. Each node has four of these reviews.

torchrun --nproc_per_node 2 examples/trainer.py
"""

import os
import tempfile

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from peerfl.hf import PeerCallback, own_process

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BAD = ["dull and far too long", "a waste of an evening", "I wanted to leave", "simply awful"]
GOOD = ["a delight throughout", "warm and very funny", "I loved every minute", "simply superb"]

rank, nodes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
tokenizer = AutoTokenizer.from_pretrained(NAME)
reviews = [
    {**tokenizer(text), "label": label}
    for label, texts in enumerate((BAD, GOOD))
    for text in texts[rank::nodes]
]
torch.manual_seed(0)  # the new head must start the same everywhere
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
callback = PeerCallback(steps_per_round=5)

with tempfile.TemporaryDirectory() as folder:
    with own_process():
        arguments = TrainingArguments(
            folder,
            max_steps=10,
            learning_rate=2e-4,
            eval_strategy="steps",
            eval_steps=5,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=reviews,
            eval_dataset=reviews,
            processing_class=tokenizer,
            callbacks=[callback],
        )
    trainer.train()

for record in callback.records:
    print(
        f"node {rank}, round {record['round']}: loss {record['loss']:.4f}, mixed {record['mixed']}"
    )
