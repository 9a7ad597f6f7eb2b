# peerguard --compress under every attack. See docs/results.md.
dataset: demo
model: mlp
nodes: 20
rounds: 30
topology: er:0.45
partition: "dirichlet:0.5"
rule: peerguard
byzantine: 0.3
omniscient: true
threads: 1
eval_every: 30
checkpoint_every: 0
keep_models: false

grid:
  - compress: true
    offence:
      - {attack: splinter, attack_scale: 3, seed: [101, 102, 103]}
      - attack: [gaussian, nan, zeros, stale, noise, directed, krum, ipm, min-max, min-sum]
      - attack: [mimic, backdoor, neurotoxin, adaptive-backdoor, label-flip, null-space, bait]
      - attack: overstate
      - attack: [alie, dissensus, estrange, lure, search, sidestep, padded, unsettle, sleeper]
      # About where an honest neighbour lies, which does more harm than the default.
      - {attack: [echo, shrink, ascent, reverse], attack_scale: 0.15}
