# The paper's training settings with the tiny model and 10 rounds, on a sample of FEMNIST.
#   peerfl sweep launch/results/femnist.yaml --data-dir leaf/data/femnist
dataset: femnist
model: tiny
nodes: 20
topology: er:0.45
rounds: 10
local_epochs: 3
batch_size: 64
lr: 0.01
byzantine: 0.3
eval_every: 10
checkpoint_every: 0
grid:
  - {rule: [sketchguard, balance], attack: gaussian}
  # The oracle mixes no attacker, so one run serves for every attack. This one measures ASR too.
  - {rule: [fedavg, oracle], attack: backdoor}
  - {rule: [sketchguard, balance], attack: directed}
  - {rule: fedavg, attack: [gaussian, directed]}
