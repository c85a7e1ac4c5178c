# A first run on images, on a CPU: SmolVLM-256M-Instruct learns which bin a part goes in, from its picture.
task: sft
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  image_kwargs:
    do_image_splitting: false  # one tile of 64 tokens an image, in place of 17
data:
  train: data/parts/train
  eval: data/parts/test
optimizer:
  lr: 1e-3
train:
  epochs: 5
  batch_size: 4
  eval_every: 30
eval:
  reward: exact_match
  max_new_tokens: 12
