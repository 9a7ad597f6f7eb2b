import json

import pytest

import peerfl
from peerfl.results.folder import NodeFolder
from peerfl.results.progress import Follower
from tests.support.folders import Site, meeting
from tests.support.tables import command


@pytest.mark.parametrize("reader", ["status", "report"])
@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"accuracy": "0.5"}, ":1: not a record"),
        ({"loss": float("nan")}, ":1: not a record"),
        ({"seconds": {"train": None}}, ":1: not a record"),
        ({"metrics": {"\ud800": 1.0}}, ":1: not a record"),
        ({"mixed": [-1]}, ":1: not a record"),
        ({"neighbours": {"one": meeting()}}, ":1: not a record"),
        ({"neighbours": {"1": meeting(distance="1")}}, ":1: not a record"),
        ({"neighbours": {"1": meeting(trust=float("inf"))}}, ":1: not a record"),
        ({"round": 1}, ":1 is damaged: it holds round 1"),
        ({"format": 2, "mixed": None}, " has format 2, but this peerfl reads format 1"),
    ],
)
def test_every_command_refuses_the_same_records(tmp_path, reader, facts, message):
    site = Site(tmp_path)
    site.record({1: meeting()})
    record = json.loads(site.folder.rounds.read_text())
    site.folder.rounds.write_text(json.dumps(record | facts) + "\n")
    assert f"rounds.jsonl{message}" in command(reader, tmp_path, status=2)


def test_a_record_is_read_as_it_was_written(tmp_path):
    site = Site(tmp_path)
    site.record({1: meeting("rejected", 0.25, share=0.5)}, later="a new field", loss=1 / 3)
    (record,) = site.folder.records()
    assert type(record) is dict and record == json.loads(site.folder.rounds.read_text())
    assert "rejected: 0.25" in command("status", tmp_path)


class Loose(peerfl.Rule):
    def mix(self):
        return [-1, self.context.rank, *map(float, super().mix())]


def test_a_rule_that_names_ranks_loosely_writes_records_that_are_read(tmp_path):
    result = peerfl.simulate(rule=Loose, nodes=2, rounds=1, max_samples=32, out=tmp_path)
    assert result.records(0)[0]["mixed"] == [1]
    assert result.summary["honest_accepted_rate"] == 1


def test_links_of_a_later_format_are_not_called_damaged(tmp_path):
    Site(tmp_path).folder.links.write_text('{"format": 2}')
    assert "links.json has format 2" in command("status", tmp_path, status=2)


def test_progress_follows_a_node_that_goes_back_to_its_checkpoint(tmp_path):
    behind, ahead = (Site(tmp_path, rank, nodes=2, rounds=4) for rank in (0, 1))
    behind.record({1: meeting()})
    for _ in range(3):
        ahead.record({0: meeting()}, accuracy=0.0)
    follower = Follower(behind.config, tmp_path)
    NodeFolder(tmp_path, 1).rounds.write_bytes(next(ahead.folder.lines()))
    behind.record({1: meeting()}, accuracy=0.25)
    assert not list(follower.news())
    ahead.record({0: meeting("rejected")}, accuracy=0.75)
    (news,) = follower.news()
    assert (news.done, news.accuracy, news.accepted, news.rejected) == (2, 0.5, 1, 1)
    assert news.saved == 0.5 and not news.missing
