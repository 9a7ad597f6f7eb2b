# The LSTM on a sample of Sentiment140. Adam makes up for the few steps that a sample gives.
#   peerfl sweep launch/results/sent140.yaml --data-dir sentiment140
dataset: sent140
nodes: 10
topology: full
rounds: 10
local_epochs: 1
batch_size: 64
optimizer: adam
lr: 0.005
sketch_size: 180
attack: directed
byzantine: 0.3
eval_every: 10
checkpoint_every: 0
grid:
  rule: [sketchguard, fedavg, oracle]
