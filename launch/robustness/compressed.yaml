grid:
  - compress: true
    offence:
      - {attack: splinter, attack_scale: 3, seed: [101, 102, 103]}
      - attack: [gaussian, nan, zeros, stale, noise, directed, krum, ipm, min-max, min-sum]
      - attack: [mimic, backdoor, neurotoxin, adaptive-backdoor, label-flip, null-space, bait]
      - attack: [alie, dissensus, lure, search, sidestep, padded, unsettle, sleeper, overstate]
      # About where an honest neighbour lies, which does more harm than the default.
      - {attack: [echo, shrink, ascent, reverse], attack_scale: 0.15}
