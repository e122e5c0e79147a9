"""Finds how many 720p RTSP cameras one watch holds, and whether it stays the same over a day.

A number of cameras is held if under 1% of their steps are dropped, and 99% of the others have their
answer within 0.5 s of the frame's sending. The peer is PyAV alone, which decodes in a thread a
camera and does nothing with the frames. The cameras' process shares the machine. Linux only.

    python -m benchmarks.watch [--device cpu --backbone mobilenetv2_100]
"""

import argparse
import math
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from benchmarks.rtsp import HOST, MAX_CAMERAS, Cameras, encoded, playing
from benchmarks.stream import untrained
from tsm.checkpoints.model_file import ModelInfo
from tsm.data.preprocessing import Preprocessing
from tsm.inference.recognizer import Recognizer
from tsm.inference.watch import source
from tsm.inference.watch.lookout import Lookout

RATE, BITS_A_PIXEL = 30, 0.075  # 2 Mbit/s at 720p
MAX_DROPPED, MAX_DELAY = 0.01, 0.5
CONNECTING_SECONDS, SETTLING_SECONDS = 8, 1
MIN_CAMERAS, MIN_SHARE, MAX_MEGABYTES = 32, 0.8, 50
DAY_SECONDS, FRAMES_A_CONNECTION, CONNECTIONS_AHEAD = 86_400, 10, 4
MAX_GROWTH_MEGABYTES = 5


def scene(height: int) -> Iterator[np.ndarray]:
    """Two seconds in which a grainy texture drifts by, and a patch of it moves the other way."""
    torch.manual_seed(0)
    width, margin = height * 16 // 9 // 2 * 2, 4 * RATE
    size = height + margin, width + margin
    octaves = (interpolate(torch.rand(1, 3, n, n), size, mode="bilinear") for n in (8, 64, 512))
    texture = (torch.cat([*octaves]).mean(0) * 255).byte().permute(1, 2, 0).numpy()
    for n in range(2 * RATE):
        pixels, side = texture[n : n + height, 2 * n : 2 * n + width].copy(), height // 3
        pixels[side : 2 * side, :side] = texture[-side:, -side - 2 * n - 1 : -2 * n - 1]
        yield pixels


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measured(latest: dict[int, float], delays: list[float], count: int, seconds: float) -> float:
    """The 99th percentile of the delays. A camera that has fallen silent makes it infinite."""
    delays.clear()
    time.sleep(seconds)
    is_heard = len(latest) == count and time.monotonic() - min(latest.values()) < 1
    return float(np.percentile(delays[:], 99)) if is_heard and delays else math.inf


def settle(latest: dict[int, float], count: int) -> None:
    deadline = time.monotonic() + CONNECTING_SECONDS
    while len(latest) < count and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(SETTLING_SECONDS)


def decoding_holds(cameras: Cameras, seconds: float, count: int) -> bool:
    latest: dict[int, float] = {}
    delays: list[float] = []
    stop = threading.Event()

    def decode(camera: int, url: str) -> None:
        options = {"rtsp_transport": "tcp", "timeout": "10000000"}
        with suppress(av.FFmpegError), av.open(url, container_options=options) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for number, _ in enumerate(container.decode(video=0)):
                latest[camera] = now = time.monotonic()
                delays.append(now - cameras.starts[camera] - number / RATE)
                if stop.is_set():
                    break

    threads = [threading.Thread(target=decode, args=at) for at in enumerate(cameras.urls(count))]
    for thread in threads:
        thread.start()
    settle(latest, count)
    delay = measured(latest, delays, count, seconds)
    stop.set()
    for thread in threads:
        thread.join()
    print(f"  decoding {count}: delay {delay:.2f} s", flush=True)
    return delay < MAX_DELAY


def watched(
    recognizer: Recognizer, cameras: Cameras, seconds: float, count: int
) -> tuple[bool, float]:
    """Whether `count` cameras are held, and the memory that the process then takes."""
    latest: dict[int, float] = {}
    delays: list[float] = []
    see = Lookout.see

    def timed(lookout: Lookout, step: source.Step, probabilities: Any) -> Any:
        reports, camera = see(lookout, step, probabilities), int(lookout.name.rpartition("/")[2])
        latest[camera] = now = time.monotonic()
        delays.append(now - cameras.starts[camera] - step.time)
        return reports

    def lost() -> int:
        return sum(camera["dropped"] + camera["damaged"] for camera in watch.status())

    with patch.object(Lookout, "see", timed), recognizer.watch(cameras.urls(count)) as watch:
        settle(latest, count)
        before, busy = lost(), time.process_time()
        delay = measured(latest, delays, count, seconds)
        dropped, cores, memory = (
            lost() - before,
            (time.process_time() - busy) / seconds,
            megabytes(),
        )
        share = dropped / max(dropped + len(delays), 1)
    is_steady = all(line["type"] != "offline" for line in watch)
    print(f"  watching {count}: delay {delay:.2f} s, {share:.1%} dropped, {cores:.1f} cores busy")
    return is_steady and delay < MAX_DELAY and share < MAX_DROPPED, memory


def most_held(holds: Callable[[int], bool], guess: int, limit: int) -> int:
    """To within 7%."""
    held, failed, count = 0, limit + 1, min(max(guess, 1), limit)
    while failed - held > max(1, 0.07 * held):
        held, failed = (count, failed) if holds(count) else (held, count)
        count = min(math.ceil(1.5 * held), limit) if failed > limit else (held + failed) // 2
    return held


def cores_a_camera(frames: list[bytes]) -> float:
    codec: Any = av.CodecContext.create("h264", "r")
    codec.thread_count, start = 1, time.process_time()
    for frame in frames:
        codec.decode(av.Packet(frame))
    return max(time.process_time() - start, 1e-3) / len(frames) * RATE


def capacity(arguments: argparse.Namespace) -> bool:
    device, height, seconds = arguments.device, arguments.height, arguments.seconds
    recognizer = Recognizer(*untrained(arguments.backbone, arguments.size, device), "auto")
    frames = encoded(scene(height), RATE, round(BITS_A_PIXEL * RATE * height**2 * 16 / 9))
    cores, rate = len(os.sched_getaffinity(0)), 8 * RATE * sum(map(len, frames)) / len(frames) / 1e6
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'No GPU'}, {cores} CPU cores")
    print(f"Causal {arguments.backbone} at {arguments.size} px, 4 steps a second")
    print(f"Cameras of {height}p, {RATE} frames a second and {rate:.1f} Mbit/s", flush=True)
    length = round((CONNECTING_SECONDS + seconds + 30) * RATE)
    with playing(frames, length, 1 / RATE, is_paced=True) as cameras:
        few = min(9, arguments.most + 1)  # first, while no freed memory lies ready for them
        (_, one), (_, more) = (watched(recognizer, cameras, 1, count) for count in (1, few))
        guess = round(0.6 * cores / cores_a_camera(frames))
        decoded = most_held(partial(decoding_holds, cameras, seconds), guess, arguments.most)
        guess = round(decoded * (MIN_SHARE if device == "cuda" else 0.25))
        held = most_held(
            lambda n: watched(recognizer, cameras, seconds, n)[0], guess, arguments.most
        )
    further = (more - one) / (few - 1)
    print(f"Held: {held} cameras, {held / max(decoded, 1):.0%} of the {decoded} of decoding alone")
    print(f"Memory: {one:.0f} MB with one camera, and {further:.1f} MB for each further one")
    is_enough = device == "cpu" or held >= max(MIN_CAMERAS, MIN_SHARE * decoded)
    return is_enough and further < MAX_MEGABYTES


class Brightness(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([10.0, -10.0]))

    def forward(self, clips: Tensor) -> Tensor:
        return clips.flatten(1).mean(1, keepdim=True) * self.weight


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(204)
        self.end_headers()


def resources() -> tuple[float, int, int]:
    time.sleep(1)  # for the last line to be posted, and the next connection to wait for its permit
    threads, files = (len([*Path("/proc/self", name).iterdir()]) for name in ("task", "fd"))
    return megabytes(), threads, files


def day(reconnections: int, device: str) -> bool:
    """Each connection brings its share of a day in a few frames, and an event with its clip."""
    steps = Preprocessing(num_segments=1, size=32, crop_scale=1, mean=[0.5] * 3, std=[0.5] * 3)
    info = ModelInfo(
        architecture=None, classes=["lit", "dark"], preprocessing=steps, clip_seconds=1
    )
    recognizer = Recognizer(Brightness().to(device), replace(info, background="dark"), "auto")
    greys = np.linspace(0, 255, FRAMES_A_CONNECTION)
    frames = encoded((np.full((180, 320, 3), grey, np.uint8) for grey in greys), RATE, 100_000)
    period, events, marks = DAY_SECONDS / 1000 / len(frames), 0, []
    with (
        playing(frames, len(frames), period, is_paced=False, permits=10) as cameras,
        patch.multiple(source, FIRST_PAUSE_SECONDS=0, MAX_PAUSE_SECONDS=0),
        HTTPServer((HOST, 0), Receiver) as receiver,
        tempfile.TemporaryDirectory() as folder,
    ):
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        url, outages, permits = f"http://{HOST}:{receiver.server_port}", 0, 10
        with recognizer.watch(cameras.urls(1), webhook=url, clips=folder, clips_gb=1e-4) as watch:
            for line in watch:
                events += line["type"] == "end" and bool(line["clip"])
                if line["type"] != "offline":
                    continue
                if (outages := outages + 1) in (10, reconnections):
                    marks.append(resources())
                    print(f"After {outages} reconnections and {events} clips: ", end="")
                    print("{:.1f} MB, {} threads, {} open files".format(*marks[-1]), flush=True)
                if outages == reconnections:
                    watch.stop()
                    cameras.permits.release()
                while outages >= 10 and permits < min(outages + CONNECTIONS_AHEAD, reconnections):
                    cameras.permits.release()
                    permits += 1
        receiver.shutdown()
    return marks[-1][1:] == marks[0][1:] and marks[-1][0] < marks[0][0] + MAX_GROWTH_MEGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=["day", "capacity"], default=["day", "capacity"])
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--backbone", default="resnet50")
    add("--size", type=int, default=224)
    add("--height", type=int, default=720, help="of the cameras' pictures")
    add("--seconds", type=float, default=4, help="over which each number of cameras is measured")
    add("--most", type=int, default=MAX_CAMERAS, help="cameras to try")
    add("--reconnections", type=int, default=1000, help="at least 10")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    parts = {
        "day": partial(day, max(arguments.reconnections, 10), arguments.device),
        "capacity": partial(capacity, arguments),
    }
    met = [parts[name]() for name in arguments.parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
