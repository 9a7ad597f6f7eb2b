# --compress against whole float32 models, with no attackers, on the bundled data.
#   peerfl sweep launch/compression.yaml --out runs/compression
dataset: demo
model: small
nodes: 20
topology: er:0.45
max_samples: 200
threads: 1
eval_every: 15
checkpoint_every: 0
keep_models: false
grid:
  - {compress: [false, true], partition: [iid, "dirichlet:0.5"], rounds: 15, seed: [0, 1, 2]}
  - {compress: [false, true], partition: [iid, "dirichlet:0.5"], rounds: 30, seed: 0}
  - {compress: [false, true], partition: "dirichlet:0.5", rounds: 15, topology: [ring, full]}
