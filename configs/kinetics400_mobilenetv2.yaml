# The TSM paper's Kinetics-400 recipe on MobileNetV2, with dense sampling. The ImageNet weights
# are timm's, not the paper's.
version: 1
model:
  backbone: mobilenetv2_100.ra_in1k
  num_segments: 8
  shift: future_first
  dropout: 0.5
data:
  sampling: dense
  multi_scale: true
  mirror: true
train:
  epochs: 50
  batch_size: 32
  optimizer: sgd
  lr: 0.02
  reference_batch: 128
  warmup: 0.0
  lr_drops: [20, 40]
  clip_norm: 20.0
  weight_decay: 0.0001
  label_smoothing: 0.0
eval:
  crops: 3
  size: 256
  clips: 10
  average: logits
