# peerguard in fine-tuning a language model, with no liar and with one. See docs/results.md.
#   peerfl sweep launch/robustness/distilgpt2.yaml --dataset tweets.csv --test-data test.csv
model: hf://distilbert/distilgpt2
dataset: tweets.csv
lora: 8
lr: 0.002
nodes: 4
rounds: 8
local_steps: 2
batch_size: 8
max_length: 16
seed: 101
settle: auto
omniscient: true
threads: 1
eval_every: 100
checkpoint_every: 0
keep_models: false

grid:
  - rule: [peerguard, oracle]
  - byzantine: 0.25
    contest:
      - {rule: oracle, attack: gaussian}
      - {rule: peerguard, attack: padded}
