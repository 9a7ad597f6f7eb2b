# The paper's five rules under its four attacks, with fewer nodes, samples and epochs than femnist.yaml.
#   peerfl sweep launch/results/rules.yaml --data-dir leaf/data/femnist
dataset: femnist
model: tiny
nodes: 10
topology: full
max_samples: 1000
rounds: 10
local_epochs: 1
batch_size: 32
lr: 0.03
byzantine: 0.3
eval_every: 10
checkpoint_every: 0
grid:
  - threat:
      - {attack: [gaussian, directed, krum, backdoor]}
      - {attack: backdoor, attack_scale: 1}
      - {attack: krum, omniscient: true}
    rule: [fedavg, krum, ubar, balance, sketchguard]
  - {rule: oracle, attack: backdoor}
