"""Builds the five layers into a small network, which learns which way a pattern moves.

python examples/layers_in_a_model.py
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import tsm

FRAMES, SIDE, WIDTH = 4, 8, 16


class MotionNet(nn.Module):
    """Clips [B, T, 3, H, W] to logits [B, 2]."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = tsm.Im2ColConv2d(3, WIDTH, kernel_size=3, padding=1)
        self.branch = nn.Sequential(
            tsm.TemporalShift(FRAMES, shift_ratio=0.25),  # lets a 2D convolution see motion
            nn.Conv2d(WIDTH, WIDTH, kernel_size=3, padding=1),
            nn.ReLU(),
        )
        self.context = nn.Sequential(
            tsm.ContextProjection(WIDTH, context_length=3),  # each frame beside its neighbours
            nn.Linear(3 * WIDTH, WIDTH),
        )
        self.smooth, self.taps = tsm.ConvShift(), nn.Parameter(torch.full((WIDTH, 3), 1 / 3))
        self.mask = tsm.FillDiagonal(dim1=1, dim2=2)
        self.classifier = nn.Linear(WIDTH, 2)

    def forward(self, clips: Tensor) -> Tensor:
        x = self.stem(clips.flatten(0, 1))  # [B * T, WIDTH, H, W], clip after clip
        x = x + self.branch(x)
        x = self.context(x.mean((2, 3)).unflatten(0, (-1, FRAMES)))  # [B, T, WIDTH]
        x = self.smooth(x.mT, self.taps.expand(len(x), -1, -1)).mT  # each channel, over time
        affinity = self.mask(x @ x.mT / WIDTH**0.5, -torch.inf)  # no frame attends to itself
        x = x + affinity.softmax(-1) @ x
        return self.classifier(x.mean(1))


def moving_patterns(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Random pictures that roll to the left (label 0) or to the right (label 1)."""
    pictures = torch.randn(count, 3, SIDE, SIDE, device=device)
    clips = torch.stack([pictures.roll(step, dims=-1) for step in range(FRAMES)], dim=1)
    labels = torch.arange(count, device=device) % 2
    clips[labels == 0] = clips[labels == 0].flip(1)
    return clips, labels


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = MotionNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(100):
        clips, labels = moving_patterns(16, device)
        loss = cross_entropy(model(clips), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    clips, labels = moving_patterns(200, device)
    accuracy = (model(clips).argmax(1) == labels).float().mean()
    print(f"accuracy on new clips: {accuracy:.0%} (chance is 50%)")


if __name__ == "__main__":
    main()
