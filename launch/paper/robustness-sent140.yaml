# Table V for Sent140: five rules, four attacks, Table IV's topologies, 0-80% attackers, three seeds.
#   peerfl sweep launch/paper/robustness-sent140.yaml --data-dir leaf/data/sent140
dataset: sent140
model: lstm
nodes: 20
rounds: 50
local_epochs: 3
batch_size: 64
lr: 0.01
max_samples: 4500
sketch_size: 180
gamma: 2
kappa: 1
alpha: 0.5
hash_seed: 42
eval_every: 5
checkpoint_every: 0
keep_models: false
grid:
  seed: [987654321, 39573295, 32599368]
  topology: [ring, "er:0.2", "er:0.45", "er:0.6", full]
  attack: [gaussian, directed, krum, backdoor]
  byzantine: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
  rule: [fedavg, krum, ubar, balance, sketchguard]
