"""`--compare-alone`: after a run, a site trains the same job alone, to see if joining helped.

The run is over by then, and nothing here may spoil it. Only alone.json is written.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import mean

from torch import nn

from peerfl.config import Config
from peerfl.config.jobs import BUILT_IN
from peerfl.data.samples import StreamSamples
from peerfl.errors import InputError
from peerfl.jobs import Job
from peerfl.learning import paired
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.replica import make_replica
from peerfl.learning.snapshot import Snapshot
from peerfl.node.checks import TrainingChecks
from peerfl.node.training import TrainingNode
from peerfl.results.alone import Comparison, Verdict, read_comparison, verdict_of
from peerfl.results.ending import Ending
from peerfl.results.record import Record, make_record
from peerfl.support import plugins

log = logging.getLogger("peerfl")
AFFORDABLE = 60.0  # seconds, up to which nobody has to ask
NOTICEABLE = 10.0  # seconds, from which the wait is announced
MakeModel = Callable[[int], nn.Module]


def compare_alone(
    nodes: Sequence[TrainingNode],
    job: Job,
    make: MakeModel,
    stopped: Callable[[], bool] = lambda: False,
) -> None:
    """For this process's nodes, in turn, once their links have closed. Ctrl-C ends only this."""
    config = nodes[0].config
    by_default = config.mixes and config.form is not BUILT_IN and config.processes == 1
    if not (by_default if config.compare_alone is None else config.compare_alone):
        return
    with suppress(KeyboardInterrupt):
        try:
            _compare_all([node for node in nodes if _is_due(node)], job, make, stopped)
        except Exception as error:
            log.warning(
                f"The run is finished, but its comparison with training alone failed: {error}"
            )


def _is_due(node: TrainingNode) -> bool:
    folder = node.store.folder
    if node.adversary or not folder.finished or Ending.of(node.config, folder).diverged:
        return False
    return not (earlier := read_comparison(folder)) or earlier.is_pending


def _compare_all(
    nodes: list[TrainingNode], job: Job, make: MakeModel, stopped: Callable[[], bool]
) -> None:
    costs = [_estimate_seconds(node) for node in nodes]
    total = sum(AFFORDABLE if cost is None else cost for cost in costs)
    goes_ahead = job.config.compare_alone or total < AFFORDABLE
    verdict: Verdict = "unfinished" if goes_ahead else "skipped"
    notes = [
        Comparison(verdict=verdict, test_rows=len(node.learner.test_data), estimated_seconds=cost)
        for node, cost in zip(nodes, costs, strict=True)
    ]
    for node, note in zip(nodes, notes, strict=True):
        note.save(node.store.folder)  # first, so that the report can tell of a kill
    if not goes_ahead:
        return
    if total > NOTICEABLE:
        who = f"node {nodes[0].rank}: " if len(nodes) == 1 else ""
        log.warning(f"{who}training alone to compare, for about {total:.0f} s; Ctrl-C skips it")
    for node, note in zip(nodes, notes, strict=True):
        node.retire()  # or a second model would raise the peak
        _compare(node, _make_learner(node, job, make), note, stopped).save(node.store.folder)


def _compare(
    node: TrainingNode, learner: Learner, note: Comparison, stopped: Callable[[], bool]
) -> Comparison:
    if _train(learner, stopped).diverged:
        return note.model_copy(update={"verdict": "diverged"})
    measures = paired.compare(paired.score(node.learner), paired.score(learner))
    return note.model_copy(update={"verdict": verdict_of(measures), "measures": measures})


def _trained_rounds(node: TrainingNode) -> list[Record]:
    records = node.store.folder.records()
    return [each for each in records if each["round"] < node.config.rounds and not each["skipped"]]


def _estimate_seconds(node: TrainingNode) -> float | None:
    """Alone, a member that joined late has all the rounds. It may have timed none of them."""
    if not (seconds := [each["seconds"] for each in _trained_rounds(node)]):
        return None
    training = node.config.rounds * mean(each.get("train", 0.0) for each in seconds)
    return training + 2 * max(each.get("evaluate", 0.0) for each in seconds)


def _make_learner(node: TrainingNode, job: Job, make: MakeModel) -> Learner:
    config, (train, test) = _with_counted_steps(node), node.shard
    if isinstance(train, StreamSamples):  # which cannot go back
        train = job.shards([node.rank])[0][0]
    replica = make_replica(config, _initial_model(node, make), node.replica.vector.device)
    return Learner(config, node.rank, replica, (train, test))


def _with_counted_steps(node: TrainingNode) -> Config:
    """Under `--round-seconds`, the steps that the run took: the machine may be idler now."""
    config, steps = node.config, node.learner.steps
    if not (config.round_seconds and steps and (rounds := len(_trained_rounds(node)))):
        return config
    return config.replace(round_seconds=None, local_steps=max(1, round(steps / rounds)))


def _initial_model(node: TrainingNode, make: MakeModel) -> nn.Module:
    """The user's file may hold one model, which is trained by now. Then it is imported anew."""
    trained = {id(each) for each in node.replica.module.parameters() if each.requires_grad}
    for _ in range(2):
        if trained.isdisjoint(map(id, (module := make(node.rank)).parameters())):
            return module
        plugins.forget()
    raise InputError("--model gives the trained model again; let it be a function that makes one")


class _QuietChecks(TrainingChecks):
    def _warn(self, topic: str, message: str) -> None:
        """It would be taken for a warning about the run."""


def _train(learner: Learner, stopped: Callable[[], bool]) -> Ending:
    """The rounds of `--rule local`, with no exchange, evaluation or checkpoint."""
    config, snapshot, judge = learner.config, Snapshot(learner.replica), DataJudge(learner)
    checks, ending = _QuietChecks(config, learner.rank, snapshot), Ending(config)
    for round in range(config.rounds):
        if stopped():
            raise KeyboardInterrupt
        judge.begin(round)
        snapshot.take()
        learner.train(round)
        learner.replica.read()
        if diverged := checks.undo_if_diverged(round, judge):
            learner.forget_optimizer()
        ending.add(make_record(round, diverged=diverged))
    return ending
