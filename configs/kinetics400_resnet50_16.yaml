# The TSM paper's Kinetics-400 recipe: ResNet-50, 16 frames, uniform sampling.
version: 1
model:
  backbone: resnet50.tv_in1k
  num_segments: 16
  shift: future_first
  dropout: 0.5
data:
  multi_scale: true
  mirror: true
train:
  epochs: 50
  batch_size: 16
  optimizer: sgd
  lr: 0.02
  reference_batch: 128
  warmup: 0.0
  lr_drops: [20, 40]
  clip_norm: 20.0
  weight_decay: 0.0001
  label_smoothing: 0.0
eval:
  crops: 10
  clips: 1
  average: logits
