# SFT of Qwen2.5-32B on reasoning traces of up to 16,384 tokens, on one GPU of 80 GiB.
task: sft
model:
  path: Qwen/Qwen2.5-32B-Instruct
data:
  train: {path: open-r1/OpenR1-Math-220k, config: default}
  eval_fraction: 0.002
  max_length: 16384
lora: {rank: 16, alpha: 32}
recompute:
  granularity: full
  offload: true  # the layers' inputs wait in 10 GiB of pinned host memory
train: {epochs: 1, batch_size: 32, eval_every: 200}
