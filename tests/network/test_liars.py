"""A member that bends the protocol itself."""

import pytest

from peerfl.cli import main
from peerfl.config import Config
from peerfl.network.presence import WORKING, Presence, left_behind, stage_of
from tests.support.harness import flags


def _send_short_models(arguments):
    from peerfl.network.gloo.link import GlooLink as Link

    send = Link.send
    Link.send = lambda link, tensor: send(link, tensor[:-1] if len(tensor) == 18 else tensor)
    main(arguments)


def test_a_short_message_is_never_mixed(bench):
    bench.plan(3, rounds=3)
    bench.start(1, 2)
    bench.fork(0, ["node", *flags(**bench.options, rank=0, max_wait=1)], program=_send_short_models)
    bench.finish()
    records = bench.records(1)
    assert [record["mixed"] for record in records] == [[2]] * 3
    assert records[0]["neighbours"]["0"]["reason"] == "non-finite model"


def claiming(*rounds):
    return [Presence(Config(), stage=stage_of(round, WORKING)) for round in rounds]


@pytest.mark.parametrize(
    ("claims", "skips"),
    [([9], False), ([9, 4], False), ([9, 5], True), ([9, 9, 4, 4], False), ([9, 9, 9, 4], True)],
)
def test_skipping_takes_two_claims_and_a_majority(claims, skips):
    assert left_behind(4, claiming(*claims), claiming(*claims)) == skips


def test_liars_gain_no_majority_by_the_absence_of_others():
    liars, absent = claiming(9, 9), [Presence(Config(), refusal="gone") for _ in range(2)]
    assert not left_behind(4, liars + absent, liars + absent)
    assert not left_behind(4, liars, liars + claiming(4, 4))  # a round's draw of edges


def test_saying_alive_or_counting_up_earns_no_endless_wait():
    presence = Presence(Config(timeout=5, max_wait=10))
    for second in range(45):
        assert not presence.overdue or second > 40
        presence.hear(second, blocked=True, our_stage=1)
        presence.tick(1, awaited=True)
    assert presence.overdue and not presence.silent
