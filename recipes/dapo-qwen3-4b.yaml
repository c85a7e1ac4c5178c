# DAPO with truncated importance sampling for Qwen3-4B on competition maths, with vLLM, on one or more GPUs of 80 GiB.
task: grpo
model:
  path: Qwen/Qwen3-4B
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  eval_fraction: 0.01
  max_length: 9216
lora: {rank: 32, alpha: 32}
optimizer: {lr: 2.0e-5, schedule: constant}
train: {steps: 400, batch_size: 32, eval_every: 40}
checkpoint: {every: 20}
grpo:
  reward: math
  group_size: 16
  loss: dapo  # asymmetric clip, token-level loss, dynamic sampling and the overlong penalty
  steps_per_rollout: 4  # the clip acts on every step after a rollout's first
  dual_clip: 3.0
  kl_cap: 10.0  # acts once kl_coef is set
  tis_cap: 2.0
rollout: {engine: vllm, max_new_tokens: 8192}
