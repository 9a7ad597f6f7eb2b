# Rules against omniscient attackers, beside training on the pooled data. See docs/results.md.
dataset: demo
model: mlp
nodes: 20
rounds: 30
topology: er:0.45
partition: "dirichlet:0.5"
omniscient: true
threads: 1
eval_every: 30
checkpoint_every: 0
keep_models: false

grid:
  - rule: [oracle, local]
    byzantine: 0.3
    attack: gaussian

  # One node that holds all the data, for as many epochs.
  - rule: local
    nodes: 1
    topology: full
    partition: iid
    schedule: cosine
    lr: [0.01, 0.03]
    weight_decay: [0.0005, 0.005]

  - byzantine: 0.3
    defence:
      - rule: [sketchguard, ubar, fedavg, krum, multi-krum, median, trimmed-mean]
      - rule: [clipped-gossip, geometric-median, ios, gts]
      - {rule: [trimmed-mean, geometric-median], nnm: true}
    attack: [gaussian, alie, ipm, min-max, min-sum, mimic, reverse, lure]
