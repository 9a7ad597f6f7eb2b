"""The scopes that an option may declare.

One that declares none belongs to the experiment: it is stored with the run, a resume may not change
it, and each site may choose its own value.
"""

from typing import Any, NewType

from pydantic import Field

Scope = NewType("Scope", str)

HANDSHAKE = Scope("handshake")  # neighbours compare it before they link
SHARED = Scope("shared")  # nodes in one run folder must agree, or its summary would be false
LOCAL = Scope("local")  # no part of the experiment, so a resume may change it
TRANSIENT = Scope("transient")  # belongs to one start of one node, and is not stored
PATH = Scope("path")  # made absolute when it is read
CODE = Scope("code")  # may refer to the user's code
LIST = Scope("list")  # its one value may be a list, which is then no axis of a sweep
ATTACK = Scope("attack")  # a sweep drops it from a run that has no attackers
SCRIPT = Scope("script")  # applies to a `Peer`, unlike the rest of `Data` and `Training`


def option(default: Any, text: str, *scopes: Scope, **limits: Any) -> Any:
    field = Field(default, description=text, **limits)
    field.metadata.extend(scopes)
    return field
