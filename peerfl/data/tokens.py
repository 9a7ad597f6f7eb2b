"""Tweets as tokens. A word's token is its hash, so that hosts need no shared vocabulary."""

import html
import re
import unicodedata
import zlib
from collections.abc import Sequence

import numpy as np

from peerfl.config.datasets import DATASETS
from peerfl.data import PADDING, TRIGGER_TOKENS

(LENGTH,) = DATASETS["sent140"].shape
WORD_TOKENS = min(TRIGGER_TOKENS) - 1

# Only ASCII counts and apostrophes split words, so a tweet has the same tokens whichever
# encoding and style of quotes it was saved with.
WORD = re.compile(r"(?P<link>(https?://|www\.)[!-~]+)|(?P<mention>@\w+)|\w+|[!?]", re.ASCII)


def tokenise(tweets: Sequence[str]) -> np.ndarray:
    """A row of tokens for each tweet, cut or padded on the right."""
    rows = np.full((len(tweets), LENGTH), PADDING, np.uint16)
    for row, tweet in zip(rows, tweets, strict=True):
        words = _words(tweet)[:LENGTH]
        row[: len(words)] = [1 + zlib.crc32(word.encode()) % WORD_TOKENS for word in words]
    return rows


def _words(tweet: str) -> list[str]:
    # Nearly every link and handle is unique, and would only add noise to other words' tokens.
    words = [
        f"<{match.lastgroup}>" if match.lastgroup else match[0].lower()
        for match in WORD.finditer(unicodedata.normalize("NFC", html.unescape(tweet)))
    ]
    return words or ["<empty>"]  # a recurrent model needs at least one step
