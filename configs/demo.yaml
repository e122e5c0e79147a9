# The recipe of `tsm demo`: small enough for a CPU, and it downloads nothing.
model:
  backbone: resnet18
  pretrained: false
  num_segments: 8
data:
  size: 32
  crop_scale: [0.9, 1.0]
  workers: 0
train:
  epochs: 3
  batch_size: 8
  lr: 0.001
