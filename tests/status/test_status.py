import json
import re
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

import peerfl
from peerfl.status import metrics
from peerfl.status.state import RunState
from tests.released.cases import ATTACKED, DATA
from tests.support.folders import Site, link, meeting
from tests.support.harness import fault, until
from tests.support.sites import Members
from tests.support.tables import command

ODD = '[red]"a"\\n\x1b[2J\n<b>} 1'


def table(out, *options):
    """Each neighbour's row, for the first node."""
    lines = command("status", out, *options).split("\n\n")[1].splitlines()
    rows = [re.split(r" {2,}", line.strip()) for line in lines if "  " in line]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}


def samples(out):
    families = text_string_to_metric_families(metrics.render(RunState(out)))
    return [sample for family in families for sample in family.samples]


def values(found, metric, **labels):
    matching = (each for each in found if labels.items() <= each.labels.items())
    return [each.value for each in matching if each.name == f"peerfl_{metric}"]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, rounds=10)
    site.record({1: meeting(trust=0.5), 2: meeting("rejected", "sketch too far")})
    site.record({1: meeting(trust=0.25), 2: meeting("absent", "no answer", bytes_received=0)})
    return site


def test_a_member_shows_each_neighbour_by_name(site):
    beta = link("beta", slow=True, waited_seconds=42.0, faults=["it flooded us"])
    site.links({1: beta, 2: link("gamma", "port", "nothing answers"), 3: link("delta")})
    with site.running():
        rows, text, found = table(site.out), command("status", site.out), samples(site.out)
    assert list(rows["beta (node 1)"].values())[1:] == [
        *("yes", "linked", "accepted", "2", "0", "0", "+0.25", "2.0 kB", "6.0 kB"),
        "slow; kept us waiting 42 s",
    ]
    assert list(rows["gamma (node 2)"].values())[1:10] == [
        *("no", "port: nothing answers", "absent: no answer"),
        *("0", "1", "1", "–", "2.0 kB", "3.0 kB"),
    ]
    assert rows["delta (node 3)"]["last verdict"] == "–"
    assert "alpha (node 0) · running · round 2/10 · accuracy 50.0%" in text
    assert "4.00 s a round, 1.00 s waiting · 0:00:32 left" in text
    assert "beta (node 1): it flooded us" in text
    assert values(found, "neighbour_reachable") == [1, 0, 1]
    assert values(found, "neighbour_trust") == [0.25]
    assert values(found, "neighbour_bytes_total", direction="received") == [6000, 3000]
    assert values(found, "neighbour_verdicts_total", neighbour="gamma") == [0, 1, 1]
    assert values(found, "state", state="running") == values(found, "neighbour_slow")[:1] == [1]

    # The file outlasts the node, and must not pass for news.
    assert {row["reachable"] for row in table(site.out).values()} == {"–"}
    assert values(samples(site.out), "neighbour_reachable") == [0, 0, 0]


def test_without_members_the_records_and_the_other_folders_tell(site):
    other = Site(site.out, rank=1, rounds=10)
    other.record({0: meeting()})
    with site.running(), other.running():
        rows = table(site.out)
    picked = [[row[key] for key in ("reachable", "why", "pace")] for row in rows.values()]
    assert picked == [
        ["yes", "answered in round 2", "works 3.00 s a round"],
        ["no", "no answer in round 2", "–"],
    ]
    with site.running():
        assert table(site.out)["node 1"]["why"] == "stopped, by its own folder"
    assert list(table(site.out, "--rank", 1)) == ["node 0"]


def test_a_narrow_terminal_loses_nothing(site, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "60")
    text = command("status", site.out)
    assert "trust: +0.25" in text and "received: 6.0 kB" in text and "…" not in text


def test_users_text_stays_text(site):
    site.record({1: meeting("rejected", ODD)}, metrics={ODD: 0.75, "gone": None})
    site.links({1: link(ODD, "setting", ODD, faults=[ODD])}, name=ODD)
    text = command("status", site.out)
    assert "\x1b" not in text and text.count(r'[red]"a"\n\x1b[2J\n<b>} 1') == 6
    found = samples(site.out)
    assert values(found, "metric") == values(found, "metric", name=ODD, node=ODD) == [0.75]
    assert values(found, "neighbour_trust", neighbour=ODD) == [0.25]


def test_it_follows_new_records_and_a_resume_that_takes_some_back(site):
    run = RunState(site.out)
    site.record({1: meeting()})
    with site.folder.rounds.open("a") as file:
        file.write('{"format": 1, "rou')
    run.refresh()
    assert run.nodes[0].neighbours[1].verdicts == {"accepted": 3}
    site.folder.rounds.write_bytes(next(site.folder.lines()))
    for _ in range(3):
        site.record({1: meeting("rejected", "model too far")})
    run.refresh()
    assert run.nodes[0].neighbours[1].verdicts == {"accepted": 1, "rejected": 3}


def test_trust_is_the_rules_own_and_the_bytes_add_up(tmp_path):
    result = peerfl.simulate(
        **ATTACKED, rule="peerguard", attack="gaussian", settle=0, out=tmp_path
    )
    found = samples(tmp_path)
    for rank in range(4):
        kept = load_file(tmp_path / f"node-{rank}/checkpoint-4.safetensors")["rule/trust"].tolist()
        assert values(found, "neighbour_trust", rank=str(rank)) == kept[:rank] + kept[rank + 1 :]
        ours = {"rank": str(rank), "direction": "received"}
        received = values(found, "neighbour_bytes_total", **ours)
        theirs = {"neighbour_rank": str(rank), "direction": "sent"}
        assert received == values(found, "neighbour_bytes_total", **theirs)
        assert sum(received) == sum(each["bytes_received"] for each in result.records(rank)) > 0


def test_a_released_folder_shows_what_it_has(tmp_path):
    out = shutil.copytree(DATA / "finished", tmp_path / "run")
    row = table(out)["node 1"]
    assert (row["trust"], row["sent"]) == ("–", "–")
    assert int(row["accepted"]) + int(row["rejected"]) == 4
    assert values(samples(out), "state", state="finished") == [1] * 4


def test_bad_input_is_named(site):
    assert "holds no run" in command("status", site.out / "other", status=2)
    assert "no folder of node 7" in command("status", site.out, "--rank", 7, status=2)
    for port in ("http", "70000", ":80"):
        assert "PORT or HOST:PORT" in command("status", site.out, "--serve", port, status=2)
    site.folder.links.write_text(json.dumps({"format": 1, "name": 3}))
    assert "links.json is damaged" in command("status", site.out, status=2)
    site.record({1: {"verdict": "accepted"}})
    assert "rounds.jsonl:3: not a record" in command("status", site.out, status=2)


def test_real_members_show_their_progress_and_why_one_is_missing(bench):
    members = Members(bench)
    members.plan(3, rounds=4, timeout=2)
    bench.schedule(fault(0, 2, "train", "go"), fault(1, 2, "train", "go"))
    members.start(0, 1)
    until(lambda: "round 2/4" in bench.log(0) if bench.fired() else False)
    until(lambda: members.links(0).get("1", {}).get("reachable"))
    rows = table(bench.out)
    (bench.folder / "go").touch()
    assert (rows["beta (node 1)"]["reachable"], rows["beta (node 1)"]["accepted"]) == ("yes", "2")
    assert rows["gamma (node 2)"]["why"].startswith("port: nothing answers at 127.0.0.1")
    assert bench.finish() == {0: 0, 1: 0}
    shown = re.findall(r"node 0: round (\d)/4  accuracy (\S+)  (.*absent 1)", bench.log(0))
    assert shown == [
        (str(each["round"] + 1), f"{each['accuracy']:.1%}", "accepted 1, rejected 0, absent 1")
        for each in bench.records(0)
    ]
