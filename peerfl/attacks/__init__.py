"""The attacks by name. A row is a reference, so that checking a name imports no torch."""

ATTACKS = {
    "gaussian": "peerfl.attacks.noise:Gaussian",
    "nan": "peerfl.attacks.noise:NotANumber",
    "directed": "peerfl.attacks.statistical:Directed",
    "krum": "peerfl.attacks.statistical:AgainstKrum",
    "alie": "peerfl.attacks.statistical:Alie",
    "backdoor": "peerfl.attacks.poisoning:Backdoor",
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
    "sidestep": "peerfl.attacks.adaptive:Sidestep",
    "sleeper": "peerfl.attacks.adaptive:Sleeper",
}
