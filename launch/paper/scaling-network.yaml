# Table VI: time and bytes against the degree. The supplement names no attack, so that is our choice.
#   peerfl sweep launch/paper/scaling-network.yaml --data-dir leaf/data/femnist --jobs 1
dataset: femnist
rounds: 3
local_epochs: 1
batch_size: 64
lr: 0.01
max_samples: 10000
seed: 987654321
attack: directed
byzantine: 0.5
eval_every: 3
checkpoint_every: 0
keep_models: false
model: baseline
grid:
  network:
    - {nodes: 20, topology: "regular:16"}
    - {nodes: 35, topology: "regular:32"}
    - {nodes: 100, topology: "regular:96"}
    - {nodes: 155, topology: "regular:154"}
    - {nodes: 300, topology: "regular:299"}
  rule: [fedavg, krum, ubar, balance, sketchguard]
