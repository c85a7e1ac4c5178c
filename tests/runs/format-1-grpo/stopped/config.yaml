task: grpo
backend: megatron
output_dir: stopped
model:
  path: model
  revision: null
  dtype: float32
  loader: auto
  quantize: null
  chat_template: null
  chat_template_kwargs: {}
  trust_remote_code: false
data:
  train: rows.jsonl
  eval: null
  eval_fraction: null
  columns: {}
  max_length: 48
  split_turns: false
  skip_bad_rows: false
  shuffle: true
  packing: true
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  target_modules: all-linear
  exclude_modules: []
  type: canonical
  init: kaiming
  rslora: false
  dora: false
  expert_rank: null
  from_adapter: null
recompute:
  granularity: auto
  method: null
  num_layers: null
  modules: null
  offload: false
parallel:
  tensor: 1
  pipeline: 1
  context: 1
  expert: 1
  sequence: auto
megatron:
  overrides: {}
optimizer:
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0.0
  clip: 1.0
train:
  steps: 4
  epochs: 1
  batch_size: 2
  micro_batch_tokens: auto
  eval_every: null
  seed: 0
  compile: false
  loggers: []
checkpoint:
  every: 100
  keep: 3
grpo:
  group_size: 3
  reward:
  - name: reward.py:capitals
    weight: 1.0
    args: {}
  reward_timeout: 60.0
  reward_workers: 1
  loss: grpo
  clip_low: null
  clip_high: null
  kl_coef: 0.1
  tis_cap: 2.0
  steps_per_rollout: 3
  resample_rounds: null
  overlong_tokens: null
  mask_truncated: false
rollout:
  engine: transformers
  merge_lora: true
  colocate: true
  server_url: null
  sync_dir: null
  gpus: null
  tensor: 1
  executable: null
  vllm_args: {}
  offload_base: auto
  overlap: false
  max_new_tokens: 6
  temperature: 0.7
  stop: []
  timeout: 3600.0
