task: kto
backend: megatron
output_dir: /FIXTURES/format-3/kto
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
  train: /FIXTURES/format-3/thumbs.jsonl
  eval: null
  eval_fraction: 0.25
  deduplicate_eval: true
  columns: {}
  ignore_columns: []
  csv_quoting: auto
  csv_verbatim: false
  max_length: 512
  truncate: false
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
  steps: null
  epochs: 1
  batch_size: 3
  micro_batch_tokens: auto
  share_prefixes: true
  eval_every: 1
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
kto:
  beta: 0.1
  desirable_weight: 1.0
  undesirable_weight: 2.0
