"""The `Peer` of a Trainer, which evaluates after a mix and keeps checkpoints of its own."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.data import IterableDataset

from peerfl.config import Config
from peerfl.config.jobs import HUB
from peerfl.data.samples import DatasetSamples
from peerfl.errors import InputError
from peerfl.hf.progress import Saved
from peerfl.launch import joining
from peerfl.learning.evaluation import as_numbers
from peerfl.learning.judge import POOL, DataJudge
from peerfl.learning.learner import Learner
from peerfl.parallel import is_parallel
from peerfl.parallel.script import shared, together
from peerfl.peer import Options, Peer
from peerfl.protocol.exchange import Exchange
from peerfl.results.entry import store_resumed_settings
from peerfl.results.folder import NodeFolder
from peerfl.results.record import SCORES, Record, make_record

OF_THE_FINAL_MODEL = (*SCORES, "metrics", "agreement")


class TrainerPeer(Peer):
    """A round is `begin`, the Trainer's steps, `exchange`, any `measure`, and `conclude`."""

    _shared = (*Peer._shared, "rounds_mixed")

    def __init__(
        self,
        model: nn.Module,
        file: str | Path | None,
        records: list[Record],
        resumed: int | None,
        is_distributed: bool,
        /,
        **options: Any,
    ) -> None:
        """It adds to `records`. `resumed` is the number of rounds in the Trainer's checkpoint."""
        self.model, self._records, self._resumed = model, records, resumed
        self._is_distributed = is_distributed  # a callback gets the model without its DDP
        self._unrecorded: Exchange | None = None
        self._before_settling: Record | None = None  # the last round of training
        self._measured: dict[str, float | None] = {}  # since that exchange
        super().__init__(model, file, **options)

    def _has_processes(self, model: nn.Module) -> bool:
        return is_parallel(model) or self._is_distributed

    def _gather(self, file: Path | None, options: Options) -> Config:
        config = super()._gather(file, options)
        folders = NodeFolder.all_in(config.out) if config.out else []
        if self._resumed is not None and any(folder.recorded_bytes for folder in folders):
            return joining.gather(
                file, options | {"resume": True}, for_script=True, **self._defaults
            )
        return config

    def _is_done(self) -> bool:
        return super()._is_done() if self._resumed is None else self._resumed >= self.config.rounds

    def _checkpoint_every(self) -> int:
        """Those of the last rounds of training and of settling, which an extension asks for."""
        last_only = self.config.total_rounds if self.config.checkpoint_every else 0
        return super()._checkpoint_every() or last_only

    def _start(self) -> None:
        """After a resume, the folder holds just the rounds of the Trainer's checkpoint."""
        if self._resumed is None:
            return super()._start()
        self._node.round = done = self.config.total_rounds if self._is_done() else self._resumed
        self._session.join_at(done)
        if self._store:
            # First, since it may refuse an extension, and the folder must then be unchanged.
            store_resumed_settings(self._stored_config, self._store.folder)
            self._store.rewind(done, records=done)
            for round in range(self._store.folder.rounds_done(), done):
                self._store.commit(make_record(round, skipped=True), None)

    def judge_on(self, loader: Any, batch_size: int, steps: int) -> None:
        """Lets the rule try models on the Trainer's own data, as a node does."""
        try:
            self._judge_on(loader, batch_size, steps)
        except InputError as error:
            self.close(linger=False)
            raise InputError(
                f"the rule {self.config.rule} cannot try this model on the Trainer's data; give "
                f'the PeerCallback a score=, or rule="sketchguard". The cause: {error}'
            ) from error

    @together
    def _judge_on(self, loader: Any, batch_size: int, steps: int) -> None:
        if not self._node.rule.needs_judge:
            return
        data = loader.dataset
        examples = list(islice(data, POOL)) if isinstance(data, IterableDataset) else data
        samples = DatasetSamples(examples, loader.collate_fn)
        # As for hf://, a language model's logits are then made in chunks, which TRL does too.
        model = f"{HUB}Trainer" if hasattr(self.model, "get_output_embeddings") else "Trainer:model"
        theirs = {"model": model, "dataset": "Trainer:train_dataset"}
        ours = {"seed": self.config.seed, "device": self.config.device, "batch_size": batch_size}
        config = Config.model_validate({**theirs, **ours})
        kind = Learner
        if self._site:
            from peerfl.parallel.learner import SiteLearner as kind
        learner = kind(config, self.rank, self._replica, (samples, samples))
        learner.last_steps = steps
        self._node.judge = DataJudge(learner)

    @shared
    def rounds_mixed(self) -> int:
        """The rounds of training that are behind us, the one that awaits its record included."""
        return min(self.round + (self._unrecorded is not None), self.config.rounds)

    @together
    def begin(self) -> None:
        """Passes over the rounds that the network has left, but for the last one of training."""
        while self.round < self.config.rounds - 1 and self._skip_if_behind():
            pass
        self._begin_round()

    @together
    def exchange(self) -> None:
        """Mixes. After the last round of training it also goes through the rounds of `settle`."""
        exchange = self._exchange()
        while self.config.rounds <= self.round + 1 < self.config.total_rounds:
            record = self._commit(exchange, {})
            self._before_settling = self._before_settling or record
            while self._skip_if_behind():
                pass
            exchange = self._exchange()
        self._unrecorded, self._measured = exchange, {}

    def measure(self, numbers: dict[str, Any], seconds: float) -> None:
        """Keeps an evaluation for the round's record, if it is of the weights just mixed."""
        if self._unrecorded:  # in the first process
            self._measured |= as_numbers(numbers, "the Trainer's evaluation")
            self._node.watch.seconds["evaluate"] += seconds

    def conclude(self) -> bool:
        """Writes the record of the last exchange. Returns whether that was still to do."""
        if record := self._last_record():
            self._records.append(record)
        return record is not None

    @together
    def _last_record(self) -> Record | None:
        exchange, self._unrecorded = self._unrecorded, None
        if not exchange:
            return None
        record = self._commit(exchange, self._measured)
        if not self._before_settling:
            return record
        # The script sees one record for each round of training.
        final = {key: value for key, value in record.items() if key in OF_THE_FINAL_MODEL}
        return cast(Record, {**self._before_settling, **final})

    @together
    def save(self, saved: Saved, path: Path) -> None:
        """With what the Trainer's checkpoint lacks: the rule's memory, and any master weights."""
        # A hyperparameter search keeps its checkpoints elsewhere.
        if not (self._is_first and path.parent.is_dir()):
            return
        self._replica.read()
        masters = {f"model/{name}" for name in self._replica.masters()}
        state = self._node.state().items()
        kept = {k: v for k, v in state if k in masters or not k.startswith("model/")}
        replace(saved, state=kept).write(path)

    @together
    def restore(self, state: dict[str, Tensor]) -> None:
        self._node.restore(self._node.state() | state)

    def close(self, linger: bool = True) -> None:
        self._close_site(failed=not linger)  # first, since this process may be closing alone
        self.conclude()
        super().close(linger)


def no_score(model: nn.Module) -> float:
    raise InputError("trying a model needs score=, or a rule that sets needs_judge")
