"""Run folders written by hand, as a site would have them."""

import json

from peerfl.config import Config
from peerfl.results.folder import NodeFolder, prepare
from peerfl.results.record import make_record

NAMES = ("alpha", "beta", "gamma", "delta")


def meeting(verdict="accepted", reason="passed", **more):
    entry = {"distance": 1.0, "threshold": 2.0, "verdict": verdict, "reason": reason}
    return entry | {"bytes_sent": 1000, "bytes_received": 3000} | more


def link(name, step="ok", why="linked", **more):
    entry = {"name": name, "address": None, "reachable": step == "ok", "step": step, "why": why}
    return entry | {"faults": [], "waited_seconds": 0.0, "slow": False} | more


class Site:
    def __init__(self, out, rank=0, **options):
        self.out, self.folder = out, NodeFolder(out, rank)
        self.config = Config(**{"out": out, "nodes": 3, "rounds": 2} | options)
        prepare(self.config, [rank])

    def record(self, neighbours, **facts):
        mixed = [j for j, each in neighbours.items() if each["verdict"] == "accepted"]
        usual = {"accuracy": 0.5, "loss": 1.0, "seconds": {"train": 3.0, "wait": 1.0}}
        usual |= {"neighbours": neighbours, "mixed": mixed, "bytes_received": 10, "bytes_full": 20}
        with self.folder.rounds.open("a") as file:
            print(json.dumps(make_record(self.folder.rounds_done(), **usual | facts)), file=file)

    def links(self, neighbours, name=None):
        rank = self.folder.rank
        own = {"format": 1, "rank": rank, "name": name or NAMES[rank]}
        self.folder.links.write_text(json.dumps(own | {"neighbours": neighbours}))

    def running(self):
        return self.folder.claim(resume=True)
