# Table V for FEMNIST with k from 100 to 100,000. The supplement names no topology, attack or
# share for this ablation, so those are our choice.
#   peerfl sweep launch/paper/sketch-size-femnist.yaml --data-dir leaf/data/femnist
dataset: femnist
model: baseline
nodes: 20
rounds: 50
local_epochs: 3
batch_size: 64
lr: 0.01
max_samples: 10000
gamma: 2
kappa: 1
alpha: 0.5
hash_seed: 42
topology: er:0.45
rule: sketchguard
attack: directed
byzantine: 0.5
eval_every: 5
checkpoint_every: 0
keep_models: false
grid:
  seed: [987654321, 39573295, 32599368]
  sketch_size: [100, 500, 1000, 5000, 10000, 50000, 100000]
