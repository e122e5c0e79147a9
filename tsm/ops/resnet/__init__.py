"""The private ops of the fused and the folded ResNet."""
