task: sft
backend: fsdp2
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
  max_length: 16
  split_turns: false
  skip_bad_rows: false
  shuffle: true
  packing: true
lora:
  rank: 2
  alpha: 32.0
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
  lr: 0.03
  schedule: cosine
  warmup_steps: null
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-05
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
