# Table V for FEMNIST, with one choice of seed, topology and attack.
#   peerfl run launch/paper/femnist.yaml --data-dir leaf/data/femnist
dataset: femnist
model: baseline
nodes: 20
rounds: 50
local_epochs: 3
batch_size: 64
lr: 0.01
max_samples: 10000
sketch_size: 1000
gamma: 2
kappa: 1
alpha: 0.5
hash_seed: 42
seed: 987654321
topology: er:0.45
rule: sketchguard
attack: directed
byzantine: 0.3
