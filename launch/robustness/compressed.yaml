# peerguard --compress under every attack, and whole models under the worst. See docs/results.md.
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
      - attack: [gaussian, nan, zeros, stale, noise, directed, krum, ipm, min-max, min-sum]
      - attack: [mimic, backdoor, neurotoxin, adaptive-backdoor, label-flip, null-space, bait]
      - attack: [dissensus, sleeper, overstate, padded, unsettle]
      # About where an honest neighbour lies, which does more harm than the default.
      - {attack: [echo, shrink, ascent], attack_scale: 0.15}

  - seed: [0, 1, 2]
    contest:
      - {compress: [false, true], attack: [search, sidestep, alie, lure]}
      - {compress: [false, true], attack: reverse, attack_scale: 0.15}
      - {compress: true, attack: splinter, attack_scale: [1.5, 3]}

  # For the bytes: on `mlp` the sketches hide the saving.
  - {model: small, rounds: 15, eval_every: 15, attack: lure, compress: [false, true]}
