"""What a member notes of a round for an audit, and the swap of signatures that ends its run.

No I/O happens here, and the model is only read. Whatever a neighbour sends in place of its
signature, or withholds, costs no more than that signature.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from peerfl.network.step import Step
from peerfl.protocol.digests import digest_of, feed
from peerfl.protocol.exchange import Exchange
from peerfl.results.record import Countersignature, Evidence
from peerfl.results.signing import Identity, Signer

log = logging.getLogger("peerfl")
WITH_WEIGHTS = ("catch-up", "model", "candidate")  # steps
DIGEST_SIZE = 32


class Witness:
    """Watches one round's steps."""

    def __init__(
        self,
        signer: Signer,
        previous: str,
        linked: Callable[[], list[int]],
        identity: Callable[[int], Identity],
    ) -> None:
        """`previous` is what the round's record will link to. `linked` gives who takes part now."""
        self._signer, self._previous = signer, previous
        self._linked, self._identity = linked, identity
        self._hashes: dict[tuple[int, str], Any] = {}  # by receiver and step
        self._cut: set[tuple[int, str]] = set()

    def steps(self, exchange: Exchange, steps: Iterable[Step]) -> Iterator[Step]:
        """Passes `steps` on, and then adds its evidence to the exchange's record."""
        met = sorted(exchange.neighbours)
        for step in steps:
            receivers = [j for j in self._linked() if j in step.outgoing]
            yield step
            if step.name in WITH_WEIGHTS:
                with exchange.watch("verify"):
                    self._note(step, receivers)
        with exchange.watch("verify"):
            kept = feed(hashlib.sha256(), exchange.replica.vector).hexdigest()
        evidence: Evidence = {
            "certificates": [
                {"rank": j, "fingerprint": self._identity(j).fingerprint} for j in met
            ],
            "sent": [
                {
                    "to": j,
                    "step": name,
                    "digest": h.hexdigest(),
                    "whole": (j, name) not in self._cut,
                }
                for (j, name), h in self._hashes.items()
            ],
            "kept": kept,
        }
        if exchange.context.round == exchange.config.total_rounds - 1:
            evidence["signatures"] = []
            yield self._countersign(exchange, evidence["signatures"])
        exchange.facts["audit"] = evidence

    def _note(self, step: Step, receivers: list[int]) -> None:
        """A message that goes to several neighbours is hashed once. A catch-up comes in slices."""
        shared: dict[int, Any] = {}
        for j in receivers:
            message, key = step.outgoing[j], (j, step.name)
            if key in self._hashes:
                feed(self._hashes[key], message)
            else:
                if id(message) not in shared:
                    shared[id(message)] = feed(hashlib.sha256(), message)
                self._hashes[key] = shared[id(message)].copy()
            if j not in step.sent:
                self._cut.add(key)

    def _countersign(self, exchange: Exchange, into: list[Countersignature]) -> Step:
        signer, round = self._signer, exchange.context.round

        def hear(rank: int, message: Tensor) -> None:
            site, said = self._identity(rank), bytes(message.tolist())
            model, previous = said[:DIGEST_SIZE].hex(), said[DIGEST_SIZE : 2 * DIGEST_SIZE].hex()
            signature = said[2 * DIGEST_SIZE :]
            if genuine := site.countersignature(signer.run, round, model, previous, signature):
                into.append(genuine)
            else:
                log.warning(f"node {own}: the signature of {site.name} is not genuine; left out")

        with exchange.watch("verify"):
            own, model = signer.identity.rank, digest_of(exchange.replica)
        signature = signer.sign_model(round, model.hex(), self._previous)
        said = model + bytes.fromhex(self._previous) + signature
        ours = torch.tensor(list(said), dtype=torch.uint8, device="cpu")
        hear(own, ours)
        outgoing = dict.fromkeys(exchange.neighbours, ours)
        return Step("signature", outgoing, exchange.neighbours, len(ours), torch.uint8, hear)
