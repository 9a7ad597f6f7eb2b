"""Real members, some of whom lie, through an outage of the honest ones' links and a late start."""

from contextlib import ExitStack
from statistics import fmean

from peerfl import Config
from scripts.relay import Relay
from tests.support.harness import SCRIPTED, fault, records, until
from tests.support.sites import Members

THREAT = {"attack": "zeros", "byzantine": 0.4}
CUT, MENDED, ROUNDS = 4, 12, 18


def test_liars_who_kept_their_links_cannot_replace_the_honest_models(bench):
    liars = sorted(Config(nodes=5, **THREAT).attackers)
    honest = [rank for rank in range(5) if rank not in liars]
    members = Members(bench)
    members.plan(5, rounds=ROUNDS, timeout=3, max_wait=6, rule=f"{SCRIPTED}:Guard", **THREAT)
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


def test_a_newcomer_comes_within_two_points_in_three_rounds_despite_a_liar(bench):
    threat = {"attack": "zeros", "byzantine": 0.34}
    (liar,) = Config(nodes=3, **threat).attackers
    members = Members(bench)
    job = {"dataset": "demo", "model": "mlp", "max_samples": 512, "rule": "peerguard"}
    members.plan(3, rounds=10_000, **job)
    for rank in range(3):
        members.start(rank, out=bench.folder / str(rank), **threat if rank == liar else {})

    def accuracies(rank):
        return [record["accuracy"] for record in records(bench.folder / str(rank), rank)]

    until(lambda: len(accuracies(0)) >= 12)
    members.start(members.enrol(), out=bench.folder / "3")
    until(lambda: sum(each is not None for each in accuracies(3)) > 3)
    first = accuracies(3).count(None)
    rounds = range(first, first + 3)
    others = [fmean(accuracies(j)[r] for j in range(3) if j != liar) for r in rounds]
    assert min(others) > 0.7
    assert any(accuracies(3)[r] > mean - 0.02 for r, mean in zip(rounds, others, strict=True))
