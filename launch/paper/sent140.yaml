# Table V for Sent140, with one choice of seed, topology and attack.
#   peerfl run launch/paper/sent140.yaml --data-dir leaf/data/sent140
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
seed: 987654321
topology: er:0.45
rule: sketchguard
attack: directed
byzantine: 0.3
