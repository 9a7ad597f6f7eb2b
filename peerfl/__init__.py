"""Federated learning with no server, in which some peers lie."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peerfl.attacks.backdoors import Backdoor
    from peerfl.attacks.base import Attack, Shown, View
    from peerfl.config import Config
    from peerfl.defense.base import Context, HoldingRule, Rule, Verdict
    from peerfl.defense.sketch import CountSketch
    from peerfl.errors import InputError, PeerflError
    from peerfl.peer import Peer
    from peerfl.simulation import simulate

__version__ = "0.2.0"
__all__ = [
    "Attack",
    "Backdoor",
    "Config",
    "Context",
    "CountSketch",
    "HoldingRule",
    "InputError",
    "Peer",
    "PeerflError",
    "Rule",
    "Shown",
    "Verdict",
    "View",
    "simulate",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Attack": "attacks.base",
    "Backdoor": "attacks.backdoors",
    "Config": "config",
    "Context": "defense.base",
    "CountSketch": "defense.sketch",
    "HoldingRule": "defense.base",
    "InputError": "errors",
    "Peer": "peer",
    "PeerflError": "errors",
    "Rule": "defense.base",
    "Shown": "attacks.base",
    "Verdict": "defense.base",
    "View": "attacks.base",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'peerfl' has no attribute {name!r}")
    return getattr(import_module(f"peerfl.{_HOMES[name]}"), name)
