"""Five real members, of whom two lie, through an outage of the honest ones' links."""

from contextlib import ExitStack

from peerfl import Config
from scripts.relay import Relay
from tests.support.harness import SCRIPTED, fault, until
from tests.support.sites import Members

THREAT = {"attack": "zeros", "byzantine": 0.4}
CUT, MENDED, ROUNDS = 4, 12, 18


def test_liars_who_kept_their_links_cannot_replace_the_honest_models(bench):
    liars = sorted(Config(nodes=5, **THREAT).attackers)
    honest = [rank for rank in range(5) if rank not in liars]
    members = Members(bench)
    members.plan(5, rounds=ROUNDS, timeout=3, rule=f"{SCRIPTED}:Guard", **THREAT)
    holds = {CUT: "cut", MENDED: "mended"}
    bench.schedule(*(fault(j, at, "train", file) for at, file in holds.items() for j in range(5)))

    def links_are(reachable):
        linked = [link["reachable"] for j in honest for link in members.links(j).values()]
        return linked == [reachable] * 12

    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(port)) for port in members.ports]
        for rank in range(5):
            direct = liars if rank in liars else [rank]
            rows = [
                row if j in direct else row | {"address": f"127.0.0.1:{relays[j].port}"}
                for j, row in enumerate(members.rows)
            ]
            members.start(rank, members=members.save(rows, f"members-{rank}.yaml"))
        for round, file in holds.items():
            until(lambda round=round: all(len(bench.records(j)) == round for j in range(5)))
            for relay in relays:
                relay.open = round == MENDED
                if round == CUT:
                    relay.cut()
            until(lambda round=round: links_are(round == MENDED))
            (bench.folder / file).touch()
        assert set(bench.finish().values()) == {0}

    for rank in honest:
        rounds = bench.records(rank)
        assert not any(record["mixed"] for record in rounds[CUT:MENDED])
        assert all(each["verdict"] != "absent" for each in rounds[-1]["neighbours"].values())
        assert not any("caught_up_from" in record for record in rounds)
        assert max(record["loss"] for record in rounds[MENDED:]) < rounds[CUT]["loss"]
