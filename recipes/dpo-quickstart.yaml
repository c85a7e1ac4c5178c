# A first DPO run on a CPU: SmolLM2-135M-Instruct learns to prefer the right team for a support message to a wrong one.
task: dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/pairs-train.jsonl
  eval: data/pairs-eval.jsonl
  max_length: 512
optimizer:
  lr: 3e-4  # far above the default, which is for long runs
train:
  epochs: 4
  batch_size: 8
  eval_every: 6
