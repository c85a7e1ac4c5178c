# A first KTO run on a CPU: SmolLM2-135M-Instruct learns the right team for a support message from thumbs up and down.
task: kto
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/thumbs-train.jsonl
  eval: data/thumbs-eval.jsonl
  max_length: 512
optimizer:
  lr: 5e-4  # above the default, which is for long runs
train:
  epochs: 4
  batch_size: 8
  eval_every: 24
