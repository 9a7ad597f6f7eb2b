"""Conversations in each format, and tiny models that can learn their answers."""

import json
import random

from peerfl import Config
from peerfl.jobs import make_job
from peerfl.learning.learner import Learner
from peerfl.learning.replica import make_replica
from tests.support.checkpoints import WORDS, checkpoint

OPPOSITES = {"awful": "great", "poor": "fine", "great": "awful", "fine": "poor"}
# Its end of a turn is not the tokenizer's end of a text.
TEMPLATE = (
    "{% for m in messages %}{{ 'usual' if m.role == 'user' else 'plain' }} {{ m.content }} <s> "
    "{% endfor %}{{ 'plain' if add_generation_prompt else '' }}"
)


def talk(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def pairs(count, seed=0):
    """The answer is the opposite of the prompt's last word."""
    rng = random.Random(seed)
    for _ in range(count):
        words = rng.choices(list(OPPOSITES), k=rng.randint(1, 4))
        yield {"prompt": " ".join(words), "completion": OPPOSITES[words[-1]]}


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def chat_model(folder, family="llama", template=TEMPLATE, **settings):
    head = "ForSeq2SeqLM" if family in ("t5", "bart") else "ForCausalLM"
    tokenizer = {"bos_token": "<s>", "chat_template": template, "words": WORDS}
    return checkpoint(folder, family, head, tokenizer=tokenizer, **settings)


def learner_on(path, model, **options):
    """Of a lone node that trains and tests on all of a file."""
    config = Config(dataset=str(path), test_data=path, model=model, nodes=1, **options)
    job = make_job(config)
    return Learner(config, 0, make_replica(config, job.model(0), "cpu"), job.shards([0])[0])
