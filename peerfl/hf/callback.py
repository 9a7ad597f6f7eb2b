"""The Trainer's events, as the steps of a round."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from fractions import Fraction
from itertools import zip_longest
from numbers import Real
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState

from peerfl.config import settings
from peerfl.errors import InputError
from peerfl.hf.peer import TrainerPeer, no_score
from peerfl.hf.progress import Saved, Schedule, saved_path
from peerfl.learning.score_judge import Score
from peerfl.parallel import tensors
from peerfl.results.record import Record

TIMINGS = ("runtime", "per_second", "preparation_time")
# A Trainer tells no callback of an exception, so its node holds the port until the next needs it.
_peers = WeakValueDictionary[str, TrainerPeer]()


class PeerCallback(TrainerCallback):
    """Mixes the Trainer's model with its neighbours' after every `steps_per_round` steps.

    The other arguments are those of `Peer`. `rounds` follows from the Trainer's steps unless it is
    given, and rules that try models out do so on the Trainer's data unless there is a `score`.
    The mix comes before the Trainer evaluates or saves, so both are of the same weights.
    """

    peer: TrainerPeer
    _schedule: Schedule

    def __init__(
        self,
        steps_per_round: int,
        *,
        config: str | Path | None = None,
        score: Score | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(steps_per_round, int) or steps_per_round < 1:
            raise InputError(f"steps_per_round must be 1 or more, not {steps_per_round!r}")
        self.steps_per_round, self.records = steps_per_round, list[Record]()
        self._file, self._score, self._options = config, score, options
        self._initial: list[Tensor] | None = None
        self._batch_size: int | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._initial = [] if args.process_index else _copies(parts["model"])

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **parts: Any) -> None:
        if args.world_size > 1 and args.deepspeed:
            raise InputError("peerfl cannot mix a model under DeepSpeed; use FSDP2 or DDP")
        model, loader = parts["model"], parts["train_dataloader"]
        size = getattr(loader, "total_batch_size", None)
        resumes = state.global_step > 0 and size == self._batch_size
        self._batch_size = size
        if hasattr(self, "peer") and self.peer.is_open and self.peer.model is model and not resumes:
            # `auto_find_batch_size` starts again from the weights as they are, and so do we.
            self.peer.conclude()
            self._schedule = self._schedule.stretched(state.max_steps)
        else:
            place = repr([self._file, *map(self._options.get, ("peers", "rank", "key"))])
            if place in _peers:
                _peers[place].close(linger=False)
            self._join(args, state, model, loader)
            _peers[place] = self.peer
        if self._score is None:
            steps = round(self._schedule.steps_per_round)
            self.peer.judge_on(loader, state.train_batch_size or args.train_batch_size, steps)
        self.peer.begin()
        if self._is_done:
            control.should_training_stop = True
            self.peer.close()

    def _join(self, args: Any, state: TrainerState, model: nn.Module, loader: Any) -> None:
        saved = Saved.read(saved_path(args, state))
        self._schedule = Schedule(self.steps_per_round * saved.stretch, state.max_steps)
        options = self._options | {"rounds": self._count_rounds(), "score": self._score or no_score}
        is_sized = isinstance(loader.dataset, Sized)
        options.setdefault("samples", len(loader.dataset) if is_sized else None)
        is_distributed = args.world_size > 1
        if not state.global_step:
            self.peer = TrainerPeer(
                model, self._file, self.records, None, is_distributed, **options
            )
            return
        if self._initial is None:
            raise InputError("to resume, pass the PeerCallback in the Trainer's callbacks=")
        done = self._schedule.rounds_after(state.global_step) + saved.lead
        self.records[:] = [record for record in self.records if record["round"] < done]
        # The neighbours know the model by its initial weights, which the resume has replaced.
        with _holding(model, self._initial, is_distributed):
            self.peer = TrainerPeer(
                model, self._file, self.records, done, is_distributed, **options
            )
            self.peer.restore(saved.state)

    def _count_rounds(self) -> int:
        available = self._schedule.rounds
        from_file = settings.read(Path(self._file)).get("rounds") if self._file else None
        rounds = int(self._options.get("rounds") or from_file or available)
        if rounds > available:
            raise InputError(
                f"{rounds} rounds of {self.steps_per_round} steps need more than the Trainer's "
                f"{self._schedule.max_steps} steps; raise its max_steps"
            )
        return rounds

    @property
    def _is_done(self) -> bool:
        return self.peer.rounds_mixed == self.peer.config.rounds

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.peer.conclude():
            self.peer.begin()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._schedule.ends_round(state.global_step) and not self._is_done:
            self.peer.exchange()
        if self._is_done:
            control.should_training_stop = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = {k: v for k, v in parts["metrics"].items() if k.startswith("eval_")}
        numbers = {
            name.removeprefix("eval_"): value
            for name, value in metrics.items()
            if not name.endswith(TIMINGS) and isinstance(value, Real)
        }
        if hasattr(self, "peer"):  # one may evaluate before training
            self.peer.measure(numbers, sum(metrics[k] for k in metrics if k.endswith("_runtime")))

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        lead = self.peer.rounds_mixed - self._schedule.rounds_after(state.global_step)
        stretch = Fraction(self._schedule.steps_per_round, self.steps_per_round)
        self.peer.save(Saved(stretch, lead, {}), saved_path(args, state))

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The last event before `load_best_model_at_end` replaces the weights that were recorded.
        if "train_runtime" in parts["logs"]:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.peer.conclude()
        self.peer.close()


def _trainable(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def _copies(model: nn.Module) -> list[Tensor]:
    return [tensors.local(each).to("cpu", copy=True) for each in _trainable(model)]


@contextmanager
def _holding(model: nn.Module, weights: list[Tensor], is_distributed: bool) -> Iterator[None]:
    """Gives the model these weights for a while. Of a site's processes, the first has them."""
    kept = _copies(model)
    for parameter, value in zip_longest(_trainable(model), weights):
        if is_distributed:
            tensors.overwrite(parameter, value)
        else:
            parameter.detach().copy_(value)
    try:
        yield
    finally:
        for parameter, value in zip(_trainable(model), kept, strict=True):
            tensors.local(parameter).copy_(value)
