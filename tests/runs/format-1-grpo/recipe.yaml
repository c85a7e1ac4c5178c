task: grpo
model: {path: model, dtype: float32}
data: {train: rows.jsonl, max_length: 48}
lora: {rank: 2, alpha: 4}
optimizer: {lr: 1e-2, eps: 1e-3, schedule: constant, warmup_steps: 0}
train: {steps: 4, batch_size: 2, compile: false}
grpo: {group_size: 3, reward: "reward.py:capitals", reward_workers: 1, steps_per_rollout: 3, kl_coef: 0.1}
rollout: {engine: transformers, max_new_tokens: 6, temperature: 0.7}
