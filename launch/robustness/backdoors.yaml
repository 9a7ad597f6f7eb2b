# --anti-backdoor on the bundled data. Each seed has its own target class and place.
#   peerfl sweep launch/robustness/backdoors.yaml --out runs/backdoors
model: mlp
nodes: 20
topology: er:0.45
rounds: 30
attack: backdoor
byzantine: 0.3
anti_backdoor: true
eval_every: 30
checkpoint_every: 0
keep_models: false
grid:
  - partition: ["dirichlet:0.5", iid]
    attack_scale: [0.1, 0.3, 1]
    threat:
      - {seed: 0, backdoor_target: 9, trigger: [patch, split], trigger_place: bottom-left}
      - {seed: 0, backdoor_target: 9, trigger: blend}
      - {seed: 1, backdoor_target: 0, trigger: [patch, split, blend]}
      - {seed: 2, backdoor_target: 4, trigger: [patch, split], trigger_place: "7,18"}
      - {seed: 2, backdoor_target: 4, trigger: blend}
  # The oracle mixes no attacker, so its accuracy serves for every trigger and scale.
  - partition: ["dirichlet:0.5", iid]
    rule: oracle
    anti_backdoor: false
    threat:
      - {seed: 0, backdoor_target: 9, trigger_place: bottom-left}
      - {seed: 1, backdoor_target: 0}
      - {seed: 2, backdoor_target: 4, trigger_place: "7,18"}
  - {partition: ["dirichlet:0.5", iid], attack: none, seed: [0, 1, 2], anti_backdoor: [false, true]}
  - partition: "dirichlet:0.5"
    seed: 1
    attack_scale: 0.3
    variant:
      - {anti_backdoor: false}
      - {attack: neurotoxin, attack_scale: 1}
      - {attack: adaptive-backdoor, attack_scale: 1}
      - {byzantine: 0.5}
      - {byzantine: 0.5, rule: oracle, anti_backdoor: false}
      - {optimizer: adam, lr: 0.001, attack_scale: 0.1}
      - {optimizer: adam, lr: 0.001, rule: oracle, anti_backdoor: false}
  - rule: peerguard
    partition: ["dirichlet:0.5", iid]
    attack_scale: [0.1, 1]
    threat:
      - {seed: 0, backdoor_target: 9, trigger: [patch, split], trigger_place: bottom-left}
      - {seed: 0, backdoor_target: 9, trigger: blend}
      - {seed: 1, backdoor_target: 0, trigger: [patch, split, blend]}
      - {seed: 2, backdoor_target: 4, trigger: [patch, split], trigger_place: "7,18"}
      - {seed: 2, backdoor_target: 4, trigger: blend}
  - {partition: iid, seed: 1, attack: adaptive-backdoor}
