model: {path: ../format-1-grpo/model, dtype: float32}
data: {train: sums.jsonl, eval_fraction: 0.1}
lora: {rank: 2, target_modules: [q_proj, down_proj]}
optimizer: {lr: 1e-2, eps: 1e-3}
