"""Datasets, their partitions and their readers."""

VOCABULARY = 10_000
PADDING = 0
TRIGGER_TOKENS = (9997, 9998, 9999)  # no word hashes to these
