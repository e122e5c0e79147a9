# Fine-tunes a DINOv2 ViT-S. A low rate, which falls towards the first block, keeps the pretrained
# features.
version: 1
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  heads: [timing]
data:
  size: 168
  crop_scale: [0.5, 1.0]
  jitter: 0.2
train:
  epochs: 30
  batch_size: 16
  lr: 0.0002
  layer_decay: 0.75
  warmup: 0.1
  clip_norm: 1.0
eval:
  clips: 2
