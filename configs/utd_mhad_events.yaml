# Events in recordings joined from UTD-MHAD, for `python -m benchmarks.events`.
# The person stands in the middle, so the frame is cropped.
version: 1
model:
  backbone: resnet18.a1_in1k
  num_segments: 16
data:
  fit: crop
  crop_scale: [0.5, 1.0]
  jitter: 0.2
train:
  epochs: 80
  batch_size: 16
  lr: 0.002
