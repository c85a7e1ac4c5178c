# SFT of gpt-oss-120b, with its experts in MXFP4 as published, on one GPU of 80 GiB.
task: sft
model:
  path: openai/gpt-oss-120b
data:
  train: {path: openai/gsm8k, config: main}
  eval_fraction: 0.02
  max_length: 2048
lora: {rank: 16, alpha: 32, expert_rank: 4}
train: {epochs: 1, batch_size: 32, eval_every: 50}
