# peerguard in fine-tuning a classifier, with no liar and with one. See docs/results.md.
#   peerfl sweep launch/robustness/minilm.yaml --dataset tweets.csv --test-data test.csv
model: hf://sentence-transformers/all-MiniLM-L6-v2
dataset: tweets.csv
target: mood
nodes: 4
rounds: 10
local_steps: 4
max_length: 16
settle: auto
omniscient: true
threads: 1
eval_every: 100
checkpoint_every: 0
keep_models: false

grid:
  - rule: [peerguard, oracle]
    seed: [101, 102]
  - byzantine: 0.25
    seed: 101
    contest:
      - {rule: oracle, attack: gaussian}
      - {rule: peerguard, attack: padded}
