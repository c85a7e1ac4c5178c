task: dpo
backend: megatron
output_dir: dpo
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
  train: pairs.jsonl
  eval: null
  eval_fraction: 0.25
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
  dropout: 0.0
  exclude_modules: []
  type: canonical
  expert_rank: null
  from_adapter: exported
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
  steps: 4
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
checkpoint:
  every: 100
  keep: 3
dpo:
  beta: 0.1
  loss: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
