"""Instruction data: conversations, their templates, and their tokens."""
