# Llama-3.1-8B on Tulu 3 with the settings of "LoRA Without Regret", on megatron. One or more GPUs of 40 GiB.
task: sft
backend: megatron
model:
  path: meta-llama/Llama-3.1-8B  # gated: accept its terms, then `hf auth login`
data:
  train: allenai/tulu-3-sft-mixture
  eval_fraction: 0.001
  max_length: 4096
  skip_bad_rows: true
lora:
  rank: 256  # a set this large exceeds the capacity of a low rank
  alpha: 32  # at every rank
  target_modules: all-linear
  init: kaiming
optimizer:
  lr: 2.9e-4  # the study's fit at Llama's hidden size of 4096: ten times the rate of full fine-tuning
  schedule: constant
  warmup_steps: 0
train:
  epochs: 1
  batch_size: 32  # with larger batches, LoRA falls behind full fine-tuning
  eval_every: 1000
checkpoint: {every: 1000}
