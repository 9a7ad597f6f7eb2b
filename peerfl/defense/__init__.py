"""The rules by name. A row is a reference, so that checking a name imports no torch."""

RULES = {
    "sketchguard": "peerfl.defense.radius:SketchGuard",
    "balance": "peerfl.defense.radius:Balance",
    "peerguard": "peerfl.defense.peerguard:PeerGuard",
    "fedavg": "peerfl.defense.baselines:FedAvg",
    "local": "peerfl.defense.baselines:Local",
    "oracle": "peerfl.defense.baselines:Oracle",
    "krum": "peerfl.defense.krum:Krum",
    "sketch-krum": "peerfl.defense.krum:SketchKrum",
    "ubar": "peerfl.defense.ubar:Ubar",
    "sketch-ubar": "peerfl.defense.ubar:SketchUbar",
    "median": "peerfl.defense.coordinates:Median",
    "trimmed-mean": "peerfl.defense.coordinates:TrimmedMean",
    "clipped-gossip": "peerfl.defense.clipping:ClippedGossip",
}
