"""The exchange, for a training loop of the user's own."""

import atexit
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from peerfl.attacks.base import Attack
from peerfl.build import connect, make_attack, make_rule
from peerfl.config import Config, script
from peerfl.defense import capabilities
from peerfl.defense.base import TrainingStats
from peerfl.errors import InputError, PeerflError
from peerfl.launch import joining
from peerfl.learning.evaluation import as_numbers
from peerfl.learning.optimizers import LearningRateSum
from peerfl.learning.score_judge import Score, ScoreJudge
from peerfl.learning.triggered import TriggeredModel
from peerfl.node import machine
from peerfl.node.node import Node
from peerfl.node.session import make_session
from peerfl.node.warnings import announce, announce_limitations
from peerfl.parallel import is_parallel
from peerfl.parallel.script import Shared, shared, together
from peerfl.protocol.exchange import Exchange
from peerfl.results.agreement import describe, holdings
from peerfl.results.entry import enter
from peerfl.results.failures import record_failure
from peerfl.results.folder import NodeFolder
from peerfl.results.record import Record
from peerfl.results.store import NodeStore
from peerfl.results.summary import write_summary
from peerfl.support import signals
from peerfl.support.environment import local_nodes

log = logging.getLogger("peerfl")
Options = dict[str, Any]
OF_OUR_TRAINING = {"precision", "gradient_accumulation", "gradient_checkpointing", "warmup"}
OF_OUR_TRAINING |= {"processes", "shard"}
ONE_SITE = (
    "these processes train one model together, so they are one site, which needs members=, or "
    "peers= and rank=. For a node in each process, leave out DDP and FSDP2, and make a Trainer and "
    "its arguments inside `with peerfl.hf.own_process():`"
)


class Peer(Shared):
    """Joins a model to the network. Use it under torchrun, or with `peers=` or `members=`.

    Options are those of `peerfl node`; the ones about data and training do not apply. `score`
    returns a model's loss on some of this node's data, for rules that try models out. `samples`
    is the size of that data, for `weigh="samples"`. `inputs` is a batch of the model's inputs from
    that data, for `anti_backdoor=True`. Records are written only if `out` is given.

    `members=` needs a `score` or a `rule`. With it, a script that is started again rejoins the
    network. If it has an `out`, it also gets back the model and the rule's memory of its last
    checkpoint.

    With a DDP or FSDP2 model, all the processes of the site make the same calls, and are one node.
    """

    agreement: dict[str, Any] | None = None  # at the end: `models`, `apart` and `far_apart`
    _stopped = False  # by Ctrl-C
    _shared: tuple[str, ...] = ("rank", "nodes", "round", "agreement", "is_open")
    _resources: ExitStack | None = None

    def __init__(
        self,
        model: nn.Module,
        config: str | Path | None = None,
        /,
        *,
        score: Score | None = None,
        samples: int | None = None,
        inputs: Any = None,
        **options: Any,
    ) -> None:
        if given := sorted(options.keys() & OF_OUR_TRAINING):
            raise InputError(f"{given[0]}= is for peerfl's own training; set it in your loop")
        options = {"device": machine.device_of(model)} | options
        file = Path(config) if config else None
        if self._has_processes(model):
            if not joining.is_placed(file, options):
                raise InputError(ONE_SITE)
            self._open_site(model, score)
        try:
            self._connect(model, file, score, samples, inputs, options)
        except BaseException:
            self._close_site(failed=True)
            raise
        self._watch_site()
        atexit.register(self._close_at_exit)

    def _has_processes(self, model: nn.Module) -> bool:
        return is_parallel(model)

    @together
    def _connect(
        self,
        model: nn.Module,
        file: Path | None,
        score: Score | None,
        samples: int | None,
        inputs: Any,
        options: Options,
    ) -> None:
        # No momentum, since it was never measured with the script's own training.
        self._defaults: Options = {"outer_momentum": 0.0} | ({"rule": "peerguard"} if score else {})
        self.config = self._gather(file, options)
        self._check(score, samples)
        may_cap = self.config.init == "shared" and "radius" in make_rule(self.config).honours
        if self.config.radius == "auto" and may_cap:
            self.config = self.config.replace(radius="travel")  # the model is not a built-in one
        self._replica = replica = self._make_replica(model, self._note_loss)
        triggered = self._triggered(inputs) if self.config.anti_backdoor else None
        self._samples, self._stored_config = (
            samples or 0,
            script.describe(self.config, replica.module),
        )
        endpoint, judge = joining.join(self.config), ScoreJudge(replica, score)
        self.rank, self.nodes = endpoint.rank, self.config.nodes
        with ExitStack() as resources:
            resources.enter_context(register_optimizer_step_post_hook(self._count_step))
            if endpoint.listener:
                resources.enter_context(endpoint.listener)
            self._store = store = self._open_store(resources)
            folder = store.folder if store else None
            announce(self.config, len(replica.parameters), folder)
            announce_limitations(triggered, folder)
            transport, topology = connect(self.config, endpoint, replica, folder, self._is_done())
            with ExitStack() as on_failure:
                on_failure.callback(transport.close, linger=False)
                parts = (replica, topology, judge, judge, triggered, store)
                self._node = Node(self.config, self.rank, *parts)
                self._session = make_session(self._node, transport)
                if self.config.members:
                    resources.enter_context(signals.exit_on_sigterm())
                self._start()
                self._begin_round()
                on_failure.pop_all()
            self._resources = resources.pop_all()

    def _note_loss(self, cause: str) -> None:
        log.error(cause)
        if store := getattr(self, "_store", None):
            record_failure(store.folder, PeerflError(cause))

    @shared
    def is_open(self) -> bool:
        return self._resources is not None

    @shared
    def round(self) -> int:
        """The number of rounds that are done."""
        return self._node.round

    def _gather(self, file: Path | None, options: Options) -> Config:
        """A member's unfinished run is continued, since its script is started again as it is."""
        config = joining.gather(file, options, for_script=True, **self._defaults)
        if config.restarts or (config.resume and not config.members):
            raise InputError("a Peer cannot resume or restart a training loop that it doesn't own")
        if config.members and config.out and config.rank is not None:
            folder = NodeFolder(config.out, config.rank)
            if folder.recorded_bytes and not folder.finished:
                return joining.gather(
                    file, {"resume": True} | options, for_script=True, **self._defaults
                )
        return config

    def _check(self, score: Score | None, samples: int | None) -> None:
        config = self.config
        if config.epsilon:
            raise InputError(
                "epsilon= needs peerfl's own training; make your loop private with Opacus"
            )
        if self._site and (config.anti_backdoor or config.backend == "nccl"):
            option = "anti_backdoor=True" if config.anti_backdoor else 'backend="nccl"'
            raise InputError(f"{option} runs in one process, so it cannot go with DDP or FSDP2")
        if config.members and score is None and "rule" not in config.model_fields_set:
            raise InputError(
                "with members=, the default rule is peerguard, which needs score=, a function from "
                "the model to its loss on local data; pass one, or choose another rule="
            )
        capabilities.check(make_rule(config), config, has_judge=score is not None)
        if config.weigh == "samples" and not (samples and samples > 0):
            raise InputError('weigh="samples" needs samples=, the size of this node\'s data')
        if config.attackers and type(make_attack(config)).poison is not Attack.poison:
            raise InputError(f"the attack {config.attack} poisons data, which a Peer never sees")
        machine.check_device(config, local_nodes())
        if config.threads:
            torch.set_num_threads(config.threads)

    def _triggered(self, inputs: Any) -> TriggeredModel:
        if inputs is None:
            raise InputError("anti_backdoor=True needs inputs=, a batch of this node's inputs")
        return TriggeredModel.on(self._replica, inputs)

    def _open_store(self, resources: ExitStack) -> NodeStore | None:
        if (out := self.config.out) is None:
            return None
        folder = NodeFolder(out, self.rank)
        if folder.recorded_bytes and not self.config.resume:
            raise InputError(f"{folder.path} already holds a run; choose another out=")
        resources.enter_context(enter(self._stored_config, folder))
        return NodeStore(self.config.replace(checkpoint_every=self._checkpoint_every()), folder)

    def _checkpoint_every(self) -> int:
        """Only a member is resumed from its run folder."""
        return self.config.checkpoint_every if self.config.members else 0

    def _is_done(self) -> bool:
        return self._store is not None and self._store.has_no_round_left()

    def _start(self) -> None:
        self._session.start(self._stored_config)
        if self.round:
            log.warning(f"node {self.rank}: continuing after round {self.round}")

    def _begin_round(self) -> None:
        self._effort = LearningRateSum()
        self._node.begin_round()

    def _count_step(self, optimizer: torch.optim.Optimizer, *call: object) -> None:
        self._effort.count(optimizer)

    def rounds(self) -> Iterator[int]:
        """The rounds to train in. Those that the network has left behind are passed over."""
        while (round := self._next_round()) is not None:
            yield round
            if self.round == round:
                raise InputError("call peer.mix() once in every round of peer.rounds()")

    @together
    def _next_round(self) -> int | None:
        while self.round < self.config.rounds:
            if not self._skip_if_behind():
                self._begin_round()
                return self.round
        self._settle()
        return None

    @together
    def mix(self, **metrics: float | None) -> Record:
        """Exchanges with the neighbours and mixes the model in place.

        Any numbers, such as `accuracy=`, `loss=` or `auc=`, go in the record that is returned,
        which says that they were measured before the mix. After the last round of training it
        also goes through the rounds of `settle`, and sets `agreement`.
        """
        if not self.is_open or self.round >= self.config.rounds:
            raise InputError(f"this Peer has ended, after {self.round} rounds")
        numbers = as_numbers(metrics, "peer.mix")
        facts = {"measured_before_mixing": True} if numbers else {}
        record = self._commit(self._exchange(), numbers, **facts)
        self._settle()
        return record

    def _settle(self) -> None:
        while self.config.rounds <= self.round < self.config.total_rounds:
            if not self._skip_if_behind():
                self._commit(self._exchange(), {})

    def _skip_if_behind(self) -> bool:
        if skipped := self._session.skip_if_behind():
            self._begin_round()
        return skipped

    @torch.no_grad()
    def _exchange(self) -> Exchange:
        exchange = self._node.exchange(TrainingStats(self._effort.total, self._samples))
        self._session.run(exchange)
        return exchange

    def _commit(self, exchange: Exchange, metrics: dict[str, float | None], **facts: Any) -> Record:
        record = self._node.commit(exchange, metrics, **facts)
        if "agreement" in record:
            self.agreement = holdings({self.rank: record["agreement"]}, self.config.attackers)
            if words := describe(self.agreement, self.config):
                log.warning(f"node {self.rank}: {words}")
        self._begin_round()
        return record

    def _close_at_exit(self) -> None:
        """After an uncaught exception nobody is waited for: NCCL's barrier would never end."""
        error = getattr(sys, "last_value", None)
        self.__exit__(None if error is None else type(error))

    def close(self, linger: bool = True) -> None:
        atexit.unregister(self._close_at_exit)
        self._close_site(failed=not linger)
        if self._resources is None:
            return
        with self._resources:
            self._resources = None
            self._session.transport.close(linger)
            if self.round == self.config.total_rounds:
                self._node.export()
            elif self._store and self.config.members:
                self._store.folder.left.touch()
            elif self._store and self._stopped:
                self._store.folder.mark_stopped()
        out = self.config.out
        if out and not any(folder.running for folder in NodeFolder.all_in(out)):
            from peerfl.report import write_report

            write_summary(out)
            write_report(out)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._stopped = kind is KeyboardInterrupt
        self.close(linger=kind is None)
