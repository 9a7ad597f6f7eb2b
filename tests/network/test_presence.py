"""Who is excused by an outage, tick by tick."""

import pytest

from peerfl.config import Config
from peerfl.network.presence import Outage, Presence

TICK = 0.25


def given_up_at(heard, goodbyes=(), max_wait=100):
    """When each neighbour is first given up. `heard` has the spans in which each speaks."""
    config = Config(timeout=10, max_wait=max_wait)
    outage, everyone, found = Outage(config), [Presence(config) for _ in heard], {}
    for now in (TICK * step for step in range(1, 1200)):
        for j, each in enumerate(everyone):
            each.tick(TICK, awaited=False)
            if any(start < now <= end for start, end in heard[j]):
                each.hear(0, False, 0)
            elif j in goodbyes:
                each.refusal = "it has left"
        outage.tick(TICK, everyone)
        found = {j: now for j, each in enumerate(everyone) if each.given_up} | found
    return [found.get(j) for j in range(len(heard))]


@pytest.mark.parametrize(
    ("heard", "options", "expected"),
    [
        ([[(0, 20)], [(0, 300)]], {}, [30, None]),
        ([[(0, 20)]], {}, [120]),
        ([[(0, 20)], [(0, 21)]], {}, [121, 121]),
        ([[(0, 20)], [(0, 50)]], {}, [30, 150]),
        ([[(0, 20)], [(0, 20), (60, 300)]], {}, [70, None]),
        ([[(0, 20), (90, 95)], [(0, 20), (92, 95)]], {}, [195, 195]),
        ([[(0, 20)], [(0, 50)]], {"goodbyes": [1]}, [30, 50]),
        ([[(0, 50)], [(0, 20)]], {"goodbyes": [1]}, [150, 20]),
        ([[(0, 20)]], {"max_wait": 4}, [30]),
    ],
    ids=[
        "one dies",
        "the only one",
        "heartbeats out of phase",
        "one after the other",
        "only one comes back",
        "a second outage",
        "the last says goodbye",
        "the last falls silent",
        "a wait below the timeout",
    ],
)
def test_only_the_last_to_fall_silent_are_waited_for(heard, options, expected):
    assert given_up_at(heard, **options) == pytest.approx(expected, abs=2 * TICK)
