"""The built-in names. Rules and attacks are references, so checking a name imports no torch."""

import os
from pathlib import Path

GRAPHS = ("full", "ring", "er", "regular")
MODELS = ("mlp", "tiny", "small", "baseline", "large", "xlarge", "celeba", "lstm")
OPTIMIZERS = ("sgd", "adam", "adamw")
LOSSES = ("auto", "cross-entropy", "bce", "mse", "l1")

RULES = {
    "sketchguard": "peerfl.defense.rules.radius:SketchGuard",
    "balance": "peerfl.defense.rules.radius:Balance",
    "peerguard": "peerfl.defense.rules.peerguard:PeerGuard",
    "fedavg": "peerfl.defense.rules.baselines:FedAvg",
    "local": "peerfl.defense.rules.baselines:Local",
    "oracle": "peerfl.defense.rules.baselines:Oracle",
    "krum": "peerfl.defense.rules.krum:Krum",
    "multi-krum": "peerfl.defense.rules.krum:MultiKrum",
    "sketch-krum": "peerfl.defense.rules.krum:SketchKrum",
    "ubar": "peerfl.defense.rules.ubar:Ubar",
    "sketch-ubar": "peerfl.defense.rules.ubar:SketchUbar",
    "median": "peerfl.defense.rules.coordinates:Median",
    "trimmed-mean": "peerfl.defense.rules.coordinates:TrimmedMean",
    "clipped-gossip": "peerfl.defense.rules.clipping:ClippedGossip",
    "geometric-median": "peerfl.defense.rules.geometric:GeometricMedian",
    "ios": "peerfl.defense.rules.outliers:Ios",
    "gts": "peerfl.defense.rules.outliers:Gts",
}
# Those with `assumes_attackers`, for refusing a node before it imports torch or makes a folder.
ASSUMING = (
    *("krum", "multi-krum", "sketch-krum", "ubar", "sketch-ubar"),
    *("trimmed-mean", "clipped-gossip", "ios", "gts"),
)

ATTACKS = {
    "gaussian": "peerfl.attacks.noise:Gaussian",
    "nan": "peerfl.attacks.noise:NotANumber",
    "zeros": "peerfl.attacks.noise:Zeros",
    "stale": "peerfl.attacks.noise:Stale",
    "noise": "peerfl.attacks.targeted:Noise",
    "directed": "peerfl.attacks.statistical:Directed",
    "krum": "peerfl.attacks.statistical:AgainstKrum",
    "alie": "peerfl.attacks.statistical:Alie",
    "ipm": "peerfl.attacks.statistical:Ipm",
    "min-max": "peerfl.attacks.statistical:MinMax",
    "min-sum": "peerfl.attacks.statistical:MinSum",
    "mimic": "peerfl.attacks.statistical:Mimic",
    "backdoor": "peerfl.attacks.backdoors:Backdoor",
    "neurotoxin": "peerfl.attacks.backdoors:Neurotoxin",
    "adaptive-backdoor": "peerfl.attacks.backdoors:AdaptiveBackdoor",
    "label-flip": "peerfl.attacks.poisoning:LabelFlip",
    "null-space": "peerfl.attacks.sketch:NullSpace",
    "bait": "peerfl.attacks.sketch:Bait",
    "echo": "peerfl.attacks.sketch:Echo",
    "dissensus": "peerfl.attacks.targeted:Dissensus",
    "shrink": "peerfl.attacks.targeted:Shrink",
    "reverse": "peerfl.attacks.targeted:Reverse",
    "ascent": "peerfl.attacks.targeted:Ascent",
    "lure": "peerfl.attacks.adaptive:Lure",
    "search": "peerfl.attacks.adaptive:Search",
    "padded": "peerfl.attacks.adaptive:Padded",
    "unsettle": "peerfl.attacks.adaptive:Unsettle",
    "estrange": "peerfl.attacks.adaptive:Estrange",
    "sidestep": "peerfl.attacks.adaptive:Sidestep",
    "splinter": "peerfl.attacks.adaptive:Splinter",
    "sleeper": "peerfl.attacks.adaptive:Sleeper",
    "overstate": "peerfl.attacks.adaptive:Overstate",
}


def is_graph_file(spec: str, folder: Path = Path()) -> bool:
    """Whether a topology names a file. A bare word that is no file is a misspelt kind."""
    kind = spec.partition(":")[0]
    if kind.lower() in GRAPHS:
        return False
    return "." in kind or "/" in kind or os.path.isfile(folder / spec)
