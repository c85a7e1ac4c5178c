# GRPO of the mixture of experts Qwen3-30B-A3B on GSM8K, with vLLM, on eight GPUs of 80 GiB.
task: grpo
model:
  path: Qwen/Qwen3-30B-A3B
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: openai/gsm8k, config: main}
  eval: {path: openai/gsm8k, config: main, split: test}
  max_length: 1536
lora:
  rank: 32
  alpha: 32
  expert_rank: 4  # a token meets 8 experts, whose ranks add up to 32
parallel: {expert: 8}
optimizer: {lr: 2.0e-5, schedule: constant}
train: {steps: 100, batch_size: 64, eval_every: 20}
checkpoint: {every: 20}
grpo: {reward: gsm8k, group_size: 8}
rollout: {engine: vllm, tensor: 4, max_new_tokens: 1024}
