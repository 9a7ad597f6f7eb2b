"""The runs that users of 0.1.0 could make, and what that release recorded in data/."""

import json
from pathlib import Path

DATA = Path(__file__).with_name("data")


def own(name):
    """By module, so that no stored file holds a path."""
    return f"tests.released.programs:{name}"


SMALL = {"model": own("model"), "dataset": own("data"), "nodes": 4, "rounds": 4, "threads": 1}
SMALL |= {"sketch_size": 32}
ATTACKED = SMALL | {"byzantine": 0.25}

PLUG_INS = {
    "loss-and-optimizer": SMALL | {"loss": own("loss"), "optimizer": own("optimizer")},
    "torch-classes": SMALL | {"loss": "torch.nn:CrossEntropyLoss", "optimizer": "torch.optim:SGD"},
    "screen": ATTACKED | {"rule": own("NearestHalf"), "attack": own("SignFlip")},
    "plain-attributes": ATTACKED | {"rule": own("Grudging"), "attack": own("SignFlip")},
    "judge": ATTACKED | {"rule": own("Judging"), "attack": own("Poisoning")},
    "add-and-mix": ATTACKED | {"rule": own("Momentum"), "attack": own("Replaying")},
    "every-hook": ATTACKED | {"rule": own("Extending"), "attack": "nan"},
    "combine": ATTACKED | {"rule": own("Midrange"), "attack": own("TwoFaced"), "attack_scale": 2},
    "shown": ATTACKED | {"rule": own("NearestHalf"), "attack": own("TwoFaced")},
    "poison": ATTACKED | {"rule": own("Plain"), "attack": own("Poisoning")},
    "aim": ATTACKED | {"rule": own("Plain"), "attack": own("Aiming")},
    "omniscient": ATTACKED | {"rule": own("Plain"), "attack": own("Aiming"), "omniscient": True},
}

# Each keeps another kind of state in its checkpoints.
INTERRUPTED = {
    "trust": ATTACKED | {"rule": "peerguard", "attack": "lure", "attack_scale": 0.5},
    "suspension": ATTACKED | {"attack": "bait", "sketch_size": 1000, "rounds": 5},
    "memory": PLUG_INS["add-and-mix"],
}


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def honest(result):
    return sorted(set(result.summary["nodes_seen"]) - set(result.summary["byzantine_nodes"]))
