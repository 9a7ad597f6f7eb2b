# peerguard under the attacks that did it most harm in tuning, beside its bounds.
# See docs/results.md.
dataset: demo
model: mlp
nodes: 20
rounds: 30
topology: er:0.45
partition: "dirichlet:0.5"
settle: auto
omniscient: true
threads: 1
eval_every: 30
checkpoint_every: 0
keep_models: false

grid:
  - rule: [peerguard, oracle, local]
    partition: ["dirichlet:0.5", "dirichlet:0.1"]
    seed: [101, 102, 103]

  - byzantine: [0.5, 0.3, 0.8]
    seed: [101, 102, 103]
    contest:
      # The bounds mix in no attacker, so one attack stands for all.
      - {rule: [oracle, local], attack: gaussian}
      - {rule: peerguard, attack: [dissensus, estrange, padded, search, unsettle]}
      - {rule: peerguard, attack: noise, attack_scale: 0.15}

  - rule: peerguard
    byzantine: 0.8
    seed: [101, 102, 103]
    offence:
      - {attack: alie}
      - {attack: reverse, attack_scale: 0.15}
