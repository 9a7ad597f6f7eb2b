"""The framing of a link, fed with what an honest neighbour would send and with much else."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from peerfl.config import Config
from peerfl.network import frames
from peerfl.network.frames import CHUNK, GRANT, MIN_CHUNK, SMALL, SMALL_BYTES, STATUS, pack
from peerfl.network.presence import Presence
from peerfl.network.stream import StreamLink
from tests.support.sites import BREACHES, LARGE, ROUND

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def feed(sent, size=LARGE):
    """Has a link that expects one message read these frames. Returns it, and what arrived."""
    link = StreamLink(iter(sent), lambda: None, MIN_CHUNK)
    link.invitation = ROUND
    memory = torch.zeros(size + 2, dtype=torch.uint8)
    transfer = link.receive(memory[1:-1])
    faults = []
    link.close = lambda fault=None: (faults.append(fault), StreamLink.close(link, fault))
    list(link.statuses())
    arrived = link.wait(transfer)
    assert memory[0] == memory[-1] == 0
    return faults, memory[1:-1].numpy().tobytes() if arrived else None


@pytest.mark.parametrize("name", BREACHES)
def test_each_breach_is_named_and_delivers_nothing(name):
    sent, why = BREACHES[name]
    faults, arrived = feed(sent(ROUND))
    assert arrived is None and why in faults[0]


numbers = st.sampled_from([0, ROUND, MIN_CHUNK, LARGE]) | st.integers(0, 2**31 - 1)
payloads = st.sampled_from([0, 1, MIN_CHUNK, SMALL_BYTES + 1]).map(lambda size: b"x" * size)
junk = st.one_of(
    st.binary(max_size=24),
    st.builds(lambda *f, p: pack(CHUNK, *f, payload=p), numbers, numbers, p=payloads),
    st.builds(lambda round, p: pack(SMALL, round, payload=p), numbers, payloads),
    st.builds(pack, st.sampled_from([GRANT, frames.RECEIPT]), numbers, numbers),
    st.builds(pack, st.just(STATUS), numbers, numbers, st.integers(0, 2), numbers),
)
HONEST = [pack(CHUNK, ROUND, at, payload=b"x" * MIN_CHUNK) for at in range(0, LARGE, MIN_CHUNK)]


@quick
@given(
    st.lists(st.tuples(st.integers(0, len(HONEST)), junk), max_size=3), st.sets(st.integers(0, 9))
)
def test_a_message_arrives_whole_or_not_at_all(insertions, dropped):
    sent = [frame for i, frame in enumerate(HONEST) if i not in dropped]
    undisturbed = sent == HONEST and not insertions
    for place, frame in insertions:
        sent.insert(place, frame)
    arrived = feed(sent)[1]
    assert arrived == b"x" * LARGE or (arrived is None and not undisturbed)


@pytest.mark.parametrize("size", [1, SMALL_BYTES, SMALL_BYTES + 1, 5 * MIN_CHUNK])
def test_messages_of_any_size_cross_both_ways_at_once(size):
    wires = SimpleQueue(), SimpleQueue()
    links = [StreamLink(iter(w.get, None), lambda w=w: w.put(None), MIN_CHUNK) for w in wires]
    sent = torch.randint(256, (2, size), dtype=torch.uint8)
    got = torch.zeros_like(sent)
    with ThreadPoolExecutor(4) as pool:
        transfers = []
        for link in links:
            link.invitation = 0
        for i, link in enumerate(links):
            pool.submit(list, link.statuses())
            pool.submit(list, map(wires[1 - i].put, link.outgoing()))
            transfers += [(link, link.send(sent[i])), (link, link.receive(got[1 - i]))]
        done = [link.wait(transfer) for link, transfer in transfers]
        for link in links:
            link.close()
    assert all(done) and got.equal(sent)


def test_a_heartbeat_overtakes_the_rest_of_a_model():
    link = StreamLink(
        iter([pack(GRANT, 0, LARGE), pack(STATUS, 1, 0, 0, 0)]), lambda: None, MIN_CHUNK
    )
    link.invitation = 0
    link.send(torch.zeros(LARGE, dtype=torch.uint8))
    next(link.statuses())
    outgoing = link.outgoing()
    first = next(outgoing)
    link.tell(2, blocked=True)
    assert [first[0], next(outgoing)[0], next(outgoing)[0]] == [CHUNK, STATUS, CHUNK]


@pytest.mark.parametrize(("rate", "given_up_after"), [(10_000, None), (5_000, 9), (100, 5)])
def test_a_message_is_waited_for_while_it_keeps_the_minimum_rate(rate, given_up_after):
    presence, seconds = Presence(Config(timeout=4, max_wait=20, min_rate=10)), 0
    while seconds < 1000 and not (presence.trickling or presence.given_up):
        presence.tick(1, awaited=True)
        presence.count(1, rate, streaming=True)
        seconds += 1
    assert seconds == (given_up_after or 1000)
