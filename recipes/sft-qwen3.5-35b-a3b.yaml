# SFT of Qwen3.5-35B-A3B, for text, on eight GPUs of 80 GiB.
task: sft
model:
  path: Qwen/Qwen3.5-35B-A3B
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: openai/gsm8k, config: main}
  eval_fraction: 0.02
  max_length: 4096
lora: {rank: 16, alpha: 32, expert_rank: 8}
parallel: {expert: 8}
train: {epochs: 1, batch_size: 64, eval_every: 50}
