# A first distillation on a CPU: SmolLM2-135M-Instruct learns to answer sums as SmolLM2-360M-Instruct does.
task: distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: data/sums.jsonl  # only the questions are used
  eval_fraction: 0.4
  max_length: 512
optimizer:
  lr: 4e-4
train:
  steps: 20
  batch_size: 4
grpo:
  group_size: 4
rollout:
  engine: transformers
  max_new_tokens: 12
