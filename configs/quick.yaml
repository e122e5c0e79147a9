# For a machine without a GPU. Each frame goes once through a frozen DINOv2, and only a head learns.
version: 1
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  freeze: backbone
  shift: none
  num_segments: 16
  heads: [timing]
data:
  size: 168
train:
  on_features: true
  epochs: 60
  batch_size: 32
  optimizer: sgd
  lr: 0.001
  weight_decay: 0
  label_smoothing: 0.3
