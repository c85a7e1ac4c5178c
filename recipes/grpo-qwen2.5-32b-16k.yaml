# GRPO of Qwen2.5-32B on competition maths at up to 16,384 tokens, with vLLM, on two GPUs of 80 GiB.
task: grpo
model:
  path: Qwen/Qwen2.5-32B-Instruct
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  eval_fraction: 0.01
  max_length: 16384
lora: {rank: 16, alpha: 32}
parallel: {tensor: 2}
optimizer: {lr: 2.0e-5, schedule: constant}
train: {steps: 300, batch_size: 16, eval_every: 25}
checkpoint: {every: 10}
grpo: {reward: math, group_size: 8}
rollout:
  engine: vllm
  max_new_tokens: 15360
  tensor: 2  # one GPU would leave vLLM a KV cache for two sequences at most
