backend: fsdp2
model: {path: model, dtype: float32}
data: {train: rows.jsonl, max_length: 16}
lora: {rank: 2}
optimizer: {lr: 3.0e-2, eps: 1.0e-5}
train: {steps: 4, batch_size: 2, compile: false}
