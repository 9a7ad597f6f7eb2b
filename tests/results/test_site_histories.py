"""Two real sites extend a finished run. Whatever befalls them, no finished model is lost."""

import json
import os
import random
import signal

import pytest

from peerfl.results.summary import summarise
from tests.support.harness import fault, records, summary, until, weights
from tests.support.sites import Members
from tests.support.tables import command


class Sites:
    """Each has a folder of its own, and `kept` has the rounds and weights of its finished model."""

    def __init__(self, bench, channel):
        self.bench, self.network = bench, Members(bench) if channel == "members" else bench
        self.outs = [bench.folder / f"site-{rank}" for rank in (0, 1)]
        self.network.plan(2)
        self.rounds = 3
        self.finish(resume=False)

    def start(self, rank, resume=True, **changes):
        options = {"rounds": self.rounds, "out": self.outs[rank]} | changes
        self.network.start(rank, **options | ({"resume": True} if resume else {}))

    def schedule(self, *faults):
        for marker in self.bench.folder.glob("fired-*"):
            marker.unlink()
        self.bench.schedule(*faults)

    def files(self):
        return {path: path.read_bytes() for out in self.outs for path in out.rglob("*.*")}

    def status(self, rank):
        return summarise(self.outs[rank])["status"]

    def reported_status(self, rank):
        command("report", self.outs[rank])
        return summary(self.outs[rank])["status"]

    def finish(self, resume=True):
        self.schedule()
        for rank in (0, 1):
            self.start(rank, resume)
        assert self.bench.finish() == {0: 0, 1: 0}
        assert [len(records(self.outs[rank], rank)) for rank in (0, 1)] == [self.rounds] * 2
        assert [self.status(rank) for rank in (0, 1)] == ["complete"] * 2
        self.kept = [(self.rounds, weights(self.outs[rank], rank)) for rank in (0, 1)]

    def assert_kept(self, rank):
        rounds, model = self.kept[rank]
        assert weights(self.outs[rank], rank) == model
        to = self.bench.folder / f"export-{os.urandom(4).hex()}"
        command("export", self.outs[rank], "--to", to)
        assert json.loads((to / "peerfl.json").read_text())["rounds"] == rounds

    def nobody_comes(self, rng):
        before, rank = self.files(), rng.randrange(2)
        self.start(rank, rounds=self.rounds + rng.choice([1, 9]), timeout=1, max_wait=1)
        assert self.bench.finish()[rank] == 1
        assert self.files() == before

    def they_disagree(self, rng):
        before = self.files()
        for rank in (0, 1):
            self.start(rank, rounds=self.rounds + 5 + rank, timeout=3)
        assert 2 in self.bench.finish().values()
        assert self.files() == before

    def they_are_interrupted(self, rng):
        hold, self.rounds = self.rounds + rng.randrange(1, 3), self.rounds + 4
        self.schedule(*(fault(rank, hold, "sketch", "never") for rank in (0, 1)))
        for rank in (0, 1):
            self.start(rank)
        until(self.bench.fired)
        numbers = [rng.choice([signal.SIGINT, signal.SIGKILL]) for _ in (0, 1)]
        workers = [int((self.outs[rank] / f"node-{rank}/pid").read_text()) for rank in (0, 1)]
        for rank, number in enumerate(numbers):
            os.kill(
                self.bench.nodes[rank].pid if number == signal.SIGINT else workers[rank], number
            )
        self.bench.finish()
        stopped = "stopped" if self.network is self.bench else "left"
        for rank, number in enumerate(numbers):
            assert self.reported_status(rank) == (stopped if number == signal.SIGINT else "failed")
            self.assert_kept(rank)
        self.finish()

    def one_is_left_alone(self):
        self.schedule(fault(1, self.rounds + 1, "mix", "kill"))  # so one round is surely shared
        self.rounds += 4
        for rank in (0, 1):
            self.start(rank, timeout=3, max_wait=600 if rank else 6)
        assert self.bench.finish() == {0: 1, 1: 1}
        assert "it ended alone" in self.bench.log(0)
        assert (self.outs[0] / "node-0/set-aside.safetensors").exists()
        for rank in (0, 1):
            assert self.reported_status(rank) == "failed"
            self.assert_kept(rank)


@pytest.mark.parametrize(("channel", "seed"), [("members", 0), ("members", 1), ("peers", 2)])
def test_a_finished_model_is_never_lost_and_the_status_is_true(bench, channel, seed):
    rng, sites = random.Random(seed), Sites(bench, channel)
    events = [sites.nobody_comes, sites.they_disagree, sites.they_are_interrupted]
    for event in rng.sample(events, len(events)):
        event(rng)
        for rank in (0, 1):
            assert sites.status(rank) == "complete"
            sites.assert_kept(rank)
    sites.one_is_left_alone()
