# QLoRA: SFT of Qwen3-8B with an NF4 base, on one GPU of 12 GiB or more. Needs lorafit[qlora].
task: sft
model:
  path: Qwen/Qwen3-8B
  quantize: nf4
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: openai/gsm8k, config: main}
  eval_fraction: 0.02
  max_length: 2048
lora: {rank: 16, alpha: 32}
train: {epochs: 1, batch_size: 32, eval_every: 50}
