"""Labels a video with ONNX Runtime and OpenCV alone: neither tsm nor PyTorch is needed.

tsm export runs/videos model.onnx --preprocessing
python examples/onnx_with_opencv.py model.onnx clip.mp4
"""

import argparse
import json

import cv2
import numpy as np
import onnxruntime


def read_clip(path: str, length: int) -> np.ndarray:
    """RGB `[length, H, W, 3]`: the middle frame of each of `length` equal parts of the video."""
    video, count = cv2.VideoCapture(path), 0
    while video.grab():  # the count in a file's header is often wrong
        count += 1
    if not count:
        raise SystemExit(f"cannot read {path}")
    wanted = [(2 * part + 1) * count // (2 * length) for part in range(length)]
    video, frames = cv2.VideoCapture(path), {}
    for number in range(wanted[-1] + 1):
        video.grab()
        if number in wanted:
            frames[number] = cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)
    return np.stack([frames[number] for number in wanted])


def main(model: str, video: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["tsm"])
    if about["streaming"] or not about.get("takes_pixels"):
        raise SystemExit(f"export {model} with --preprocessing, and without --streaming")
    if about["preprocessing"]["sampling"] != "uniform":
        raise SystemExit(f"{model} takes dense clips; docs/export.md says which frames those are")
    clip = read_clip(video, about["preprocessing"]["num_segments"])
    (probabilities,) = session.run(["probabilities"], {"pixels": clip[None]})[0]
    for label in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[label]:.4f} {about['classes'][label]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("video")
    main(**vars(parser.parse_args()))
