# A first GRPO run on a CPU: SmolLM2-135M-Instruct learns to give a sum and stop, from rewards alone.
task: grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/sums.jsonl  # every sum of two digits from 1 to 9
  eval_fraction: 0.3
  max_length: 512
optimizer:
  lr: 2e-4
train:
  steps: 30
  batch_size: 2
grpo:
  group_size: 4
  reward: gsm8k  # 1 if the completion ends in time, and its last number is the row's answer
rollout:
  engine: transformers
  max_new_tokens: 16
