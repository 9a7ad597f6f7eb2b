"""Whose model a node takes after an outage, a restart or a late start, whatever others claim."""

from itertools import zip_longest

import numpy as np
import pytest
import torch

from peerfl.defense.base import TrainingStats
from peerfl.errors import InputError
from peerfl.protocol import catch_up
from peerfl.protocol.catch_up import CatchUp
from tests.support.rig import Network

DIM = 300
HONEST = (1 + 0.05 * np.random.default_rng(0).normal(size=(5, DIM))).astype(np.float32)


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(catch_up, "SLICE", 128)


class NoJudge:
    def balanced_loss(self, parameters):
        raise InputError("no score")


class Gullible:
    """Data on which every model does equally well, as a backdoored one may."""

    def balanced_loss(self, parameters):
        return 0.0


def side(tracker, exchange, here):
    median = yield from tracker.steps(exchange, here, len(here), len(exchange.neighbours))
    if median:
        exchange.adopt(*median)


def rendezvous(network, trackers, present, alter=lambda sender, number, message: message):
    """The steps before one exchange. `alter` gives what arrives, or None for nothing."""
    exchanges = [member.make_exchange(TrainingStats()) for member in network.members]
    sides = [
        side(tracker, exchange, here)
        for tracker, exchange, here in zip(trackers, exchanges, present, strict=True)
    ]
    for number, steps in enumerate(zip_longest(*sides)):
        for rank, step in enumerate(steps):
            for sender in step.incoming if step else ():
                sent = steps[sender].outgoing.get(rank) if steps[sender] else None
                if (message := alter(sender, number, sent)) is not None:
                    step.deliver(sender, message[: step.size])
    return exchanges


def join(models, judge=None, lost=None, stale=(), absent=0):
    """A newcomer of zeros afterwards, and its sources. `lost` falls silent after one slice."""
    network = Network([np.zeros(DIM), *models, *HONEST[:absent]])
    newcomer, here = network.members[0], set(range(1 + len(models)))
    newcomer.judge = judge or newcomer.judge
    newcomer.snapshot.parameters.copy_(newcomer.replica.vector - 0.25)  # as if it had trained
    trackers = [CatchUp(newcomer=True) for _ in network.members]
    for rank in (0, *stale):
        trackers[rank].skip()
    present = [sorted(here - {rank}) if rank in here else [] for rank in range(len(trackers))]

    def alter(sender, number, message):
        return None if sender == lost and number >= 2 else message

    exchange = rendezvous(network, trackers, present, alter)[0]
    np.testing.assert_allclose(exchange.context.w - exchange.context.start, 0.25, atol=1e-5)
    return network.models[0], exchange.caught_up_from


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_newcomer_takes_the_median(count):
    model, sources = join(HONEST[:count])
    np.testing.assert_array_equal(model, np.median(HONEST[:count], axis=0))
    assert sources == list(range(1, count + 1))


@pytest.mark.parametrize(("count", "absent"), [(2, 0), (4, 0), (3, 1)])
def test_its_own_model_breaks_a_tie_and_stands_in_for_the_absent(count, absent):
    votes = [*HONEST[:count], *np.zeros((1 + absent, DIM))]
    np.testing.assert_array_equal(join(HONEST[:count], absent=absent)[0], np.median(votes, axis=0))


@pytest.mark.parametrize("lie", [0, 1e38, -np.inf, np.nan, HONEST[0] + 9 * np.eye(DIM)[7]])
def test_one_liar_of_three_moves_no_number_beyond_the_honest_ones(lie):
    model, _ = join([HONEST[0], np.full(DIM, lie), HONEST[1]])
    assert (HONEST[:2].min(axis=0) <= model).all() and (model <= HONEST[:2].max(axis=0)).all()


@pytest.mark.parametrize(
    "case", [{"absent": 2}, {"lost": 1, "absent": 1}, {"stale": [2], "absent": 1}], ids=str
)
def test_a_minority_gives_it_nothing(case):
    model, sources = join(HONEST[:2], **case)
    assert not model.any() and not sources


def test_another_newcomer_is_no_source():
    assert join([*HONEST[:3], np.zeros(DIM)], stale=[4])[1] == [1, 2, 3]


@pytest.mark.parametrize("count", [1, 3])
def test_it_keeps_its_own_model_if_that_does_better_on_its_data(count):
    model, sources = join(np.full((count, DIM), 3))
    assert not model.any() and not sources


def test_without_data_it_takes_no_single_neighbours_word():
    assert not join(HONEST[:1], NoJudge())[1]
    assert join(HONEST[:2], NoJudge())[1] == [1, 2]


def live_through(seed):
    """Checks one history, and returns how often an honest node took a model in it."""
    rng = np.random.default_rng(seed)
    nodes = int(rng.integers(3, 10))
    liars = set(rng.permutation(nodes)[: (nodes - 1) // 2].tolist())
    honest = sorted(set(range(nodes)) - liars)
    network = Network(rng.normal(size=(nodes, DIM)))
    for member in network.members:
        member.judge = rng.choice([Gullible(), NoJudge()])
    trackers = [CatchUp(newcomer=True) for _ in range(nodes)]
    away = {rank: int(rng.integers(8)) * (rng.random() < 0.3) for rank in honest}  # yet to join
    cut, taken = {}, 0

    def alter(sender, number, message):
        if sender not in liars:
            return message
        if number == 0:
            return torch.tensor([rng.choice([0, 0, 0, 1, 2, 255]), rng.integers(2)]).byte()
        return None if rng.random() < 0.02 else lie

    for round in range(20):
        lie = torch.full((128,), rng.choice([0, 50, -50, 1e38, np.inf, np.nan]))
        event, rank, until = rng.random(), rng.choice(honest), round + rng.integers(1, 9)
        if event < 0.15:  # an outage, which the liars sit out in comfort
            cut |= dict.fromkeys(rng.choice(honest, rng.integers(1, 2 * len(honest))), until)
        elif event < 0.35:  # a restart, which forgets how stale the node was
            away[rank], trackers[rank] = until, CatchUp(newcomer=False)
        skipping = {j for j in honest if round < away[j]}
        here = set(range(nodes)) - skipping - {j for j in cut if round < cut[j]}
        present = [sorted(here - {j}) if j in here else [] for j in range(nodes)]
        for j in honest:
            network.members[j].replica.vector.add_(torch.tensor(rng.normal(size=DIM)).float())
        before = network.models[honest]
        playing = [CatchUp(False) if j in skipping else trackers[j] for j in range(nodes)]
        exchanges = rendezvous(network, playing, present, alter)
        for j in skipping:
            trackers[j].skip()
        after = network.models[honest]
        assert (before.min(axis=0) <= after).all() and (after <= before.max(axis=0)).all(), seed
        for j in honest:
            if sources := exchanges[j].caught_up_from:
                assert set(sources) - liars, seed
                taken += 1
    return taken


def test_no_history_lets_a_minority_move_a_number_beyond_the_honest_ones():
    assert sum(map(live_through, range(60))) > 60
