"""A conversation as text, by the tokenizer's chat template or by a plain one of ours."""

from typing import Any

from jinja2 import TemplateError

from peerfl.data.chat.conversations import Conversation, Message

_TURNS = (
    "{% for message in messages %}"
    "{{ '' if loop.first else '\\n\\n' }}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ END if message.role == 'assistant' else '' }}"
    "{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)
PLAIN = _TURNS.replace("END", "eos_token")
# An encoder reads the prompt alone. A lone one goes as it is, which is how flan-t5 was trained.
PLAIN_SOURCE = (
    "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    + _TURNS.replace("END", "''")
    + "{% endif %}{{ eos_token }}"
)
_PROBE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]


def give_template(tokenizer: Any, is_encoder_decoder: bool) -> None:
    """A plain one if it has none, which then goes with it into an export."""
    if not tokenizer.chat_template:
        begins = tokenizer("Hello")["input_ids"][:1] == [tokenizer.bos_token_id]
        plain = PLAIN_SOURCE if is_encoder_decoder else PLAIN
        tokenizer.chat_template = "{{ bos_token }}" * begins + plain


def render(
    tokenizer: Any, conversation: Conversation, messages: list[Message], **variables: Any
) -> str:
    """Some of a conversation's messages. Unless they end in an answer, they ask for one."""
    asks = messages[-1]["role"] != "assistant"
    variables = {"add_generation_prompt": asks, "tools": conversation.tools} | variables
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **variables))
    except (TemplateError, TypeError, ValueError) as error:
        raise conversation.refusal(f"the model's chat template refuses it: {error}") from None


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the template ends an answer, if there is one."""
    tail = tokenizer.apply_chat_template(_PROBE, tokenize=False).rpartition("Goodbye")[2]
    added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
    marks = (i for i, text in added.items() if text.strip() and text in tail)
    return min(marks, key=lambda i: tail.index(added[i]), default=None)
