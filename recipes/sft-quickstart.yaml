# A first SFT run on a CPU: SmolLM2-135M-Instruct learns to route support messages as JSON.
task: sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart-train.jsonl
  eval: data/quickstart-eval.jsonl
  max_length: 512
train:
  epochs: 3
  batch_size: 8
  eval_every: 12
eval:
  reward: json  # 1 if the answer parses to the row's own JSON
  max_new_tokens: 48  # ample for these replies; the base's longer ones would take a CPU minutes
