# GRPO with tools on a CPU: SmolLM2-135M-Instruct learns to call the right tool, and to report its answer.
task: grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: data/tools.jinja  # the model's own has no tools
data:
  train: data/shop.jsonl  # each question follows one worked example, of the other tool
  eval_fraction: 0.4
  max_length: 512
optimizer:
  lr: 3e-4
train:
  steps: 12
  batch_size: 2
eval:
  temperature: 1  # the base's greedy calls are right already, and its sampled ones seldom are
grpo:
  group_size: 6
  tools: [data/shop.py:price, data/shop.py:stock]
  max_turns: 2
  reward: gsm8k  # 1 if the last number of the last reply is the row's answer
rollout:
  engine: transformers
  max_new_tokens: 32
