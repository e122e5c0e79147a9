# The paper's Something-Something settings with a causal shift, for gestures in a live stream.
version: 1
model:
  backbone: resnet50.tv_in1k
  num_segments: 8
  shift: causal
  dropout: 0.5
data:
  multi_scale: true
  mirror: true
  swap_directions: true
train:
  epochs: 50
  batch_size: 32
  optimizer: sgd
  lr: 0.01
  reference_batch: 64
  warmup: 0.0
  lr_drops: [20, 40]
  clip_norm: 20.0
  weight_decay: 0.0005
  label_smoothing: 0.0
eval:
  crops: 3
  size: 256
  clips: 2
  average: logits
