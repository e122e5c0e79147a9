# UTD-MHAD. No mirroring, because its actions are right-handed.
version: 1
model:
  backbone: resnet18.a1_in1k
  num_segments: 16
data:
  crop_scale: [0.5, 1.0]
  jitter: 0.2
  group: '_s(\d+)_'
train:
  epochs: 80
  batch_size: 16
  lr: 0.002
eval:
  clips: 2
