# GRPO of Qwen3-0.6B on GSM8K, with vLLM, on one GPU of 16 GiB or more.
task: grpo
model:
  path: Qwen/Qwen3-0.6B
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: openai/gsm8k, config: main}
  eval: {path: openai/gsm8k, config: main, split: test}
  max_length: 1024
lora: {rank: 32, alpha: 32}
optimizer: {lr: 3.0e-5, schedule: constant}
train: {steps: 200, batch_size: 32, eval_every: 25}
checkpoint: {every: 25}
grpo: {reward: gsm8k, group_size: 8}
rollout: {engine: vllm, max_new_tokens: 640}
