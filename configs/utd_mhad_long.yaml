# UTD-MHAD, with mixed clips and a long schedule. The region brings the crops nearer to the arms.
version: 1
model:
  backbone: resnet18.a1_in1k
  num_segments: 16
data:
  region: [0.1, 0, 0.85, 0.85]
  size: 160
  crop_scale: [0.5, 1.0]
  group: '_s(\d+)_'
train:
  epochs: 200
  batch_size: 16
  lr: 0.002
  mixup: 0.4
  cutmix: 1.0
eval:
  clips: 2
