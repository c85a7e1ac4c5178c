# SFT of Qwen2.5-7B on reasoning traces of up to 16,384 tokens, on one GPU of 80 GiB.
task: sft
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: {path: open-r1/OpenR1-Math-220k, config: default}
  eval_fraction: 0.002
  max_length: 16384
lora: {rank: 32, alpha: 32}
train: {epochs: 1, batch_size: 32, eval_every: 200}
