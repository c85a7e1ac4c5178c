task: grpo
model: {path: ../format-1-grpo/model, dtype: float32}
data: {train: sums.jsonl, max_length: 448}
lora: {rank: 2, target_modules: [q_proj, down_proj]}
optimizer: {lr: 1e-2, eps: 1e-3}
train: {steps: 4, batch_size: 2}
grpo: {group_size: 2, tools: "game.py:add", environment: "game.py:Digits", max_turns: 2, steps_per_rollout: 3}
rollout: {engine: transformers, max_new_tokens: 8}
