# peerguard on four sites' own tables, with no liar and with one. See docs/results.md.
#   peerfl sweep launch/robustness/sites.yaml --dataset 'site-{rank}.csv' --test-data test.csv \
#       --target sick --seed 101
nodes: 4
settle: auto
omniscient: true
threads: 1
eval_every: 10
checkpoint_every: 0
keep_models: false

grid:
  - rule: [peerguard, oracle, local, sketchguard]
  - {rule: peerguard, compress: true}

  - byzantine: 0.25
    contest:
      - {rule: oracle, attack: gaussian}
      - {rule: sketchguard, attack: reverse, attack_scale: 0.1}
      - {rule: peerguard, attack: [alie, ipm, dissensus, stale, lure, sidestep, search, overstate]}
      - {rule: peerguard, attack: estrange, attack_scale: [0.5, 1, 1.6]}
      - {rule: peerguard, attack: [label-flip, padded, unsettle], attack_scale: [0.3, 1, 2]}
      - {rule: peerguard, attack: [reverse, ascent, shrink, noise], attack_scale: [0.005, 0.02, 0.1]}
