"""Trains a TSM in a plain PyTorch loop, then saves it, scores it and labels a video with it.

python examples/own_loop.py videos model.safetensors --epochs 10
"""

import torch
from jsonargparse import auto_cli
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import tsm
from tsm.data import BatchTransform, VideoDataset, collate


def main(
    data: str,
    out: str,
    backbone: str = "resnet18",
    pretrained: bool = True,
    size: int = 224,
    epochs: int = 10,
    workers: int = 2,
) -> None:
    """`data` needs a train and a test split. `out` is a new .safetensors file."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = VideoDataset(data, "train", augment=True, num_segments=8, size=size)
    loader = DataLoader(
        dataset,
        batch_size=16,
        shuffle=True,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device == "cuda",
    )
    model = tsm.TSM(len(dataset.classes), backbone, 8, pretrained).to(device)
    transform = BatchTransform(device, mean=model.mean, std=model.std)
    optimizer = torch.optim.AdamW(tsm.parameter_groups(model, weight_decay=0.05), lr=1e-3)

    for epoch in range(epochs):
        dataset.set_epoch(epoch)  # or every epoch would draw the same frames and crops
        for batch in loader:
            clips, labels = transform(batch)
            loss = cross_entropy(model(clips), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    tsm.save(model, out, classes=dataset.classes, size=size)

    scores = tsm.evaluate(out, data, "test")
    print(f"test: top-1 {scores['top1']:.0%} on {scores['videos']} videos")

    video = VideoDataset(data, "test").paths[0]
    label, probability = tsm.load(out).predict(video)[0]
    print(f"{video}: {label} {probability:.0%}")


if __name__ == "__main__":  # a worker process may import this file again
    auto_cli(main)
