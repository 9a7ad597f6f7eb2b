"""Failures that reach the user as one message, with no traceback of ours."""

import difflib
from collections.abc import Iterable


class PeerflError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""

    exit_status = 1


class InputError(PeerflError, ValueError):
    """The settings, a file or the user's own code is at fault."""

    exit_status = 2


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Words the refusal of a name, with the nearest valid one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {what} {name!r}; {hint}"
