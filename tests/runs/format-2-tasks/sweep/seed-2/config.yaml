task: sft
backend: megatron
output_dir: sweep/seed-2
model:
  path: ../format-1-grpo/model
  revision: null
  dtype: float32
  loader: auto
  quantize: null
  quantize_experts: false
  chat_template: null
  chat_template_kwargs: {}
  trust_remote_code: false
data:
  train: sums.jsonl
  eval: null
  eval_fraction: 0.1
  columns: {}
  ignore_columns: []
  csv_quoting: auto
  csv_verbatim: false
  max_length: 2048
  split_text: false
  split_turns: false
  special_tokens_as_text: false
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
  batch_size: 32
  micro_batch_tokens: auto
  share_prefixes: true
  eval_every: null
  patience: null
  seed: 2
  compile: auto
  cuda_graphs: true
  loggers: []
checkpoint:
  every: 100
  keep: 3
