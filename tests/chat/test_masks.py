"""Which tokens the loss covers, against TRL and against worked examples."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from peerfl import InputError
from peerfl.learning import token_loss
from tests.support.chats import chat_model, learner_on, talk, write_jsonl
from tests.support.checkpoints import checkpoint

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALOGUES = [talk("Two and two?", "Four.", "And three more?", "Seven, I think."), talk("Hi", "Ho")]
EACH = "{% for m in messages %}"
MARKED = (
    EACH + "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}"
    "{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)
HEADED = (
    EACH + "<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}"
)
ENDLESS = (
    EACH + "{{ m.role }}> {{ m.content }};{% endfor %}{{ 'assistant>' * add_generation_prompt }}"
)
# As in Mistral's, a note goes before the last question, and is gone once that has its answer.
REWRITING = (
    EACH + "{% if m.role == 'user' %}{{ 'Be brief. ' * loop.last }}Q {{ m.content }} A:{% else %}"
    "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOL)
    own = tokenizer.chat_template
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "pad_token_id": 2}
    model = checkpoint(folder, head="ForCausalLM", **sizes)

    def change(template):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.chat_template = own if template == "own" else template
        tokenizer.save_pretrained(folder)
        return model, tokenizer

    return change


def whole_batch(learner):
    return learner.batch(learner.train_data, np.arange(len(learner.train_data)))


def labelled(labels):
    return sorted([(i, t) for i, t in enumerate(row) if t != -100] for row in labels.tolist())


@pytest.mark.parametrize("template", ["own", HEADED, MARKED])
def test_the_mask_the_loss_and_its_gradient_are_trls(
    tmp_path, with_template, template, monkeypatch
):
    monkeypatch.setattr(token_loss, "LOGITS_AT_ONCE", 200_000)  # so that there are several chunks
    model, tokenizer = with_template(template)
    # Without marks in the template, TRL can mask all but the last answer only.
    rows = [{"prompt": each[:1], "completion": each[1:2]} for each in DIALOGUES]
    rows = [{"messages": each} for each in DIALOGUES] if template == MARKED else rows
    learner = learner_on(write_jsonl(tmp_path / "t.jsonl", rows), model)
    inputs, labels = whole_batch(learner)
    outputs, loss = learner.task.run(inputs, labels)
    loss.backward()

    reference = AutoModelForCausalLM.from_pretrained(model.removeprefix("hf://"))
    settings = SFTConfig(tmp_path, assistant_only_loss=template == MARKED, use_cpu=True, bf16=False)
    trainer = SFTTrainer(
        reference, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(reference, dict(batch))
    expected.backward()

    assert labelled(labels) == labelled(batch["labels"])
    assert outputs is None
    torch.testing.assert_close(loss, expected)
    for ours, theirs in zip(learner.module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


SYSTEM = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
WORKED = {
    "own": [
        f"<|im_start|>{SYSTEM}<|im_end|>\n<|im_start|>user\nA?<|im_end|>\n<|im_start|>assistant\n"
        "«B.<|im_end|>\n»<|im_start|>user\nC?<|im_end|>\n<|im_start|>assistant\n«D.<|im_end|>\n»"
    ],
    None: ["User: A?\n\nAssistant:« B.<|im_end|>»\n\nUser: C?\n\nAssistant:« D.<|im_end|>»"],
    ENDLESS: [
        "user> A?;assistant>« B.;<|im_end|>»",
        "user> A?;assistant> B.;user> C?;assistant>« D.;<|im_end|>»",
    ],
    REWRITING: [
        "Be brief. Q A? A:«B.<|im_end|>»",
        "Q A? A:B.<|im_end|>Be brief. Q C? A:«D.<|im_end|>»",
    ],
}


@pytest.mark.parametrize("template", WORKED, ids=["own", "plain", "endless", "rewriting"])
def test_every_answer_is_learnt_with_its_end(tmp_path, with_template, template):
    model, tokenizer = with_template(template)
    path = write_jsonl(tmp_path / "t.jsonl", [{"messages": talk("A?", "B.", "C?", "D.", "E?")}])
    inputs, labels = whole_batch(learner_on(path, model))
    shown = []
    for ids, mask, row in zip(*inputs.values(), labels, strict=True):
        pieces = zip(map(tokenizer.decode, ids[mask == 1]), row, strict=False)
        text = "".join(piece if label == -100 else f"«{piece}»" for piece, label in pieces)
        shown.append(text.replace("»«", ""))
    assert shown == WORKED[template]


@pytest.mark.parametrize("answer", ["d", "<think>Hm.</think>So."])
def test_an_answer_follows_a_prompt_that_opens_it(tmp_path, with_template, answer):
    thinking = EACH + "{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    thinking += "{{ '<think>\n' * add_generation_prompt }}"
    model, tokenizer = with_template("{{ (date_string or '')[-4:] }}" + thinking)
    path = write_jsonl(tmp_path / "t.jsonl", [{"messages": talk("A?", answer)}])
    inputs, (labels,) = whole_batch(learner_on(path, model))
    learnt = answer.removeprefix("<think>") + "<|im_end|>"
    assert tokenizer.decode(labels[labels >= 0]) == learnt
    assert tokenizer.decode(inputs["input_ids"][0]) == f"2024A?<|im_end|><think>\n{learnt}"


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_has_the_loss_that_transformers_gives(tmp_path, family):
    model = chat_model(tmp_path / "m", family, None, decoder_start_token_id=1)
    rows = [{"messages": talk("poor", "fine fine")}, {"messages": talk("great awful", "usual")}]
    learner = learner_on(
        path := write_jsonl(tmp_path / "t.jsonl", rows), model, loss="cross-entropy"
    )
    with pytest.raises(InputError, match="--loss does not apply"):
        learner_on(path, model, loss="mse")
    inputs, labels = whole_batch(learner)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "m")
    pairs = zip(inputs["input_ids"], labels.where(labels >= 0, 1), strict=True)
    assert {tuple(tokenizer.decode(list(pair))) for pair in pairs} == {
        ("poor </s> <pad>", "fine fine </s>"),
        ("great awful </s>", "usual </s> <pad>"),
    }
    expected = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "m")(**inputs, labels=labels).loss
    outputs, loss = learner.task.run(inputs, labels)
    torch.testing.assert_close(loss, expected)
    assert outputs is None and learner.task.output_type.terms(outputs, labels) == 5


def test_a_model_that_caps_its_logits_keeps_its_own_loss(tmp_path):
    model = chat_model(tmp_path / "m", "gemma2", final_logit_softcapping=0.5)
    learner = learner_on(
        write_jsonl(tmp_path / "t.jsonl", [{"messages": talk("a", "poor")}]), model
    )
    inputs, labels = whole_batch(learner)
    assert learner.task.run(inputs, labels)[1] == learner.module(**inputs, labels=labels).loss
