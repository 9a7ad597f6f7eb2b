# The sketch-size ablation, with the settings of rules.yaml.
#   peerfl sweep launch/results/sketch-size.yaml --data-dir leaf/data/femnist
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
rule: sketchguard
attack: directed
grid:
  sketch_size: [100, 500, 1000, 10000, 100000]
