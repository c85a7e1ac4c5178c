task: grpo
backend: megatron
output_dir: /FIXTURES/format-3/grpo
model:
  path: /FIXTURES/format-1-grpo/model
  revision: null
  dtype: float32
  loader: auto
  quantize: null
  quantize_experts: false
  chat_template: null
  chat_template_kwargs: {}
  trust_remote_code: false
data:
  train: /FIXTURES/format-2-tasks/sums.jsonl
  eval: null
  eval_fraction: null
  deduplicate_eval: true
  columns: {}
  ignore_columns: []
  csv_quoting: auto
  csv_verbatim: false
  max_length: 448
  truncate: true
  split_text: false
  split_turns: false
  special_tokens_as_text: auto
  allow_omissions: false
  allow_unused_columns: false
  skip_bad_rows: false
  shuffle: true
  packing: true
lora:
  rank: 2
  alpha: 32.0
  dropout: 0.0
  target_modules:
  - q_proj
  - down_proj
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
  offload: null
  tile_tokens: null
parallel:
  tensor: auto
  pipeline: auto
  context: auto
  expert: auto
  sequence: auto
megatron:
  overrides: {}
optimizer:
  lr: 0.01
  schedule: cosine
  warmup_steps: null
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
  share_prefixes: true
  eval_every: auto
  patience: null
  seed: 0
  compile: auto
  cuda_graphs: true
  loggers: []
eval:
  rows: 512
checkpoint:
  every: 100
  minutes: 30.0
  keep: 3
grpo:
  group_size: 2
  reward: []
  reward_timeout: 60.0
  reward_workers: 4
  retry_timeout: 90.0
  leave_out_failures: false
  tools:
  - /FIXTURES/format-2-tasks/game.py:add
  environment: /FIXTURES/format-2-tasks/game.py:Digits
  max_turns: 2
  tool_timeout: null
  concurrent_episodes: 256
  loss: grpo
  clip_low: null
  clip_high: null
  dual_clip: null
  kl_coef: 0.0
  kl_cap: null
  tis_cap: 2.0
  steps_per_rollout: 3
  resample_rounds: null
  overlong_tokens: null
  mask_truncated: false
rollout:
  engine: transformers
  merge_lora: auto
  colocate: true
  server_url: null
  sync_dir: null
  gpus: null
  tensor: auto
  executable: null
  vllm_args: {}
  offload_base: auto
  overlap: false
  max_new_tokens: 8
  temperature: 1.0
  stop: []
  timeout: 3600.0
