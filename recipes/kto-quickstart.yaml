# A first KTO run on a CPU: from thumbs up and down, SmolLM2-135M-Instruct learns to stop apologising.
task: kto
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/thumbs-train.jsonl
  eval: data/thumbs-eval.jsonl
  max_length: 512
train:
  eval_every: 24
eval:
  reward: {name: regex, args: {pattern: '(?i)^(?!.*(sorry|apolog))'}}  # 1 if the answer has no apology
  max_new_tokens: 24
