# Table VII: time and bytes against the model's size. The supplement names no attack, so that is
# our choice.
#   peerfl sweep launch/paper/scaling-model.yaml --data-dir leaf/data/femnist --jobs 1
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
nodes: 155
topology: regular:154
grid:
  model: [tiny, small, baseline, large, xlarge]
  rule: [fedavg, krum, ubar, balance, sketchguard]
