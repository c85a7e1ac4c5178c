task: dpo
model: {path: ../format-1-grpo/model, dtype: float32}
data: {train: pairs.jsonl, eval_fraction: 0.25}
lora: {from_adapter: exported}
optimizer: {lr: 1e-2, eps: 1e-3}
train: {steps: 4, batch_size: 3, eval_every: 1}
