model: {path: model, dtype: float32}
data: {train: rows.jsonl, max_length: 48}
lora: {rank: 2, alpha: 4}
optimizer: {lr: 1e-2, eps: 1e-3}
train: {steps: 4, batch_size: 4, compile: false}
