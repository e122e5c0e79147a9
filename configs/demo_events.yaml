# The recipe of `tsm demo --events`: small enough for a CPU, and it downloads nothing.
model:
  backbone: resnet18
  pretrained: false
  num_segments: 8
data:
  window: auto
  size: 32
  workers: 0
train:
  epochs: 5
  batch_size: 8
  lr: 0.001
