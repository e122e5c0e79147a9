# The TSM paper's UCF101 settings, for HMDB51. It fine-tunes a Kinetics model:
#   tsm train DATA --config hmdb51 --model.start_from kinetics.safetensors
version: 1
model:
  backbone: resnet50.tv_in1k
  num_segments: 8
  shift: future_first
  dropout: 0.8
  freeze: batch_norm
data:
  multi_scale: true
  mirror: true
train:
  epochs: 25
  batch_size: 32
  optimizer: sgd
  lr: 0.001
  reference_batch: 64
  warmup: 0.0
  lr_drops: [10, 20]
  clip_norm: 20.0
  weight_decay: 0.0005
  label_smoothing: 0.0
eval:
  crops: 3
  size: 256
  clips: 2
  average: logits
