# The default recipe on a network that uses all five ops: the temporal shift in the backbone, im2col
# in the stem, and context projection, conv shift and fill diagonal in the three heads.
version: 1
model:
  backbone: resnet18
  num_segments: 8
  shift: past_first
  stem: im2col
  heads: [context, adaptive, attention]
  fused: false  # or the shift would run inside the BatchNorm kernels, not as its own
