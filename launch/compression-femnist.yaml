# --compress against whole float32 models, with no attackers, on FEMNIST's writers.
#   peerfl sweep launch/compression-femnist.yaml --data-dir leaf/data/femnist
dataset: femnist
model: small
nodes: 20
topology: er:0.45
max_samples: 200
rounds: 15
threads: 1
eval_every: 15
checkpoint_every: 0
keep_models: false
grid:
  - {compress: [false, true]}
