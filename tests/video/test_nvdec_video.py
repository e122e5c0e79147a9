import ctypes
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter

import tsm
from tests.toys import ColourModel, toy_config, write_colours
from tests.video.numbered_videos import FIXTURES, damage, picture, write_video
from tsm.cli import main
from tsm.config import load_config
from tsm.data import loader
from tsm.data.preprocessing import Preprocessing
from tsm.data.storing import LONG_BYTES, map_videos
from tsm.errors import TSMError, VideoError
from tsm.training import trainer
from tsm.training.origin import fixed_settings
from tsm.video import nvdec_video, pyav_video
from tsm.video.readers import open_video
from tsm.video.rgb import planar, to_rgb
from tsm.video.video import MAX_PIXELS, has_video_suffix
from tsm.video.video_file import open_stream

ON_THE_GPU = [
    ("libx264", "yuv420p", None),
    ("libx264", "yuvj420p", (90, False)),
    ("libx265", "yuv420p", None),
    ("libvpx-vp9", "yuv420p", None),
    ("libx265", "yuv420p10le", (-90, True)),
]


@pytest.fixture(params=["without a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def helped(request, monkeypatch):
    """The frames that came from the GPU. Without one, the CPU has to take over from the start."""
    frames = []
    monkeypatch.setattr(nvdec_video, "planar", lambda *a: frames.append(a[0].pts) or planar(*a))
    for name, value in {"LEAST_PIXELS": 0, "LEAST_EFFORT": 0, "DECODERS": 2}.items():
        monkeypatch.setattr(nvdec_video, name, value)
    if request.param != "cuda":
        monkeypatch.setattr(nvdec_video, "_driver", Mock)
        monkeypatch.setattr(nvdec_video, "_context", lambda gpu: None)
        monkeypatch.setattr(
            pyav_video, "open_stream", lambda *a, hardware, **k: open_stream(*a, **k)
        )
    return frames if request.param == "cuda" else None


def shared_out(path, decoder, step=1):
    def work(reader, part):
        return reader.pictures(part, MAX_PIXELS, skip_damage=True)

    try:
        video = open_video(path, decoder=decoder)
        return dict(video.share_out(work, list(range(0, len(video), step)), 5, 8))
    except VideoError as error:
        return {-1: str(error)}


def assert_same_frames(*paths, step=1):
    wrong = {}
    for path in paths:
        found, expected = (shared_out(path, decoder, step) for decoder in ("nvdec", "pyav"))
        assert list(found) == list(expected), path
        wrong[path.name] = [n for n in found if not np.array_equal(found[n], expected[n])]
    assert paths and not {name: numbers for name, numbers in wrong.items() if numbers}


def videos_in(folder):
    return sorted(path for path in folder.rglob("*") if has_video_suffix(path.name))


def large(number):
    return picture(number, 200, 264)


@pytest.mark.parametrize(("codec", "layout", "turn"), ON_THE_GPU)
def test_frames_equal_the_cpus_bit_for_bit(helped, tmp_path, codec, layout, turn):
    path = write_video(tmp_path / "v.mp4", range(50), codec, draw=large, pix_fmt=layout, turn=turn)
    assert_same_frames(path)
    assert_same_frames(path, step=7)
    assert helped is None or len(helped) == 2 + 50 + 8  # each read tries one frame first


@pytest.mark.parametrize(
    "name", ["bt601.mp4", "bt709_full_range.mp4", "bt2020c.mp4", "h264_10bit.mp4"]
)
def test_the_gpus_layout_turns_into_the_cpus_without_loss(name):
    with open_stream(FIXTURES / name) as (container, stream):
        frame = next(container.decode(stream))
    layout, reformatter = frame.format.name, VideoReformatter()
    interleaved = planar(frame, "p010le" if "10" in layout else "nv12", reformatter)
    found = to_rgb(planar(interleaved, layout, reformatter), reformatter)
    assert np.array_equal(found, to_rgb(frame, reformatter))


def test_every_odd_file_gives_the_cpus_frames(helped):
    assert_same_frames(*videos_in(FIXTURES), step=3)
    assert helped is None or helped


@pytest.mark.gpu
@pytest.mark.parametrize("helped", ["cuda"], indirect=True)
def test_other_peoples_files_give_the_cpus_frames(helped, external_data):
    assert_same_frames(*videos_in(external_data / "videos"), step=3)


def test_the_cpu_takes_over_at_damage(helped, tmp_path, caplog):
    path = write_video(tmp_path / "v.mp4", range(60), draw=large)
    damage(path, path.stat().st_size // 2, b"\xff" * 200)
    with caplog.at_level(logging.WARNING):
        assert_same_frames(path)
    frames = shared_out(path, "nvdec")
    assert frames[0] is not None and any(frame is None for frame in frames.values())
    assert caplog.text.count("the CPU takes over") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("helped", ["cuda"], indirect=True)
def test_decoders_start_while_a_graph_is_captured(helped, tmp_path):
    path = write_video(tmp_path / "v.mp4", range(30), draw=large)
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with (
        ThreadPoolExecutor(1) as thread,
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        x += 1
        assert len(thread.submit(shared_out, path, "nvdec").result()) == 30
    graph.replay()
    assert x.item() == 1 and len(helped) == 1 + 30


@pytest.fixture
def gpus(helped, monkeypatch):
    """Those that decoders were started on. torch's current GPU is 2 at first."""
    opened, current = [], [2]

    def exchange(gpu):
        current.append(current[-1] if gpu < 0 else gpu)
        return current[-2]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(nvdec_video, "_context", opened.append)
    monkeypatch.setattr(nvdec_video, "HWAccel", Mock())
    return opened


@pytest.mark.parametrize("helped", ["without a GPU"], indirect=True)
@pytest.mark.parametrize(("device", "gpu"), [("cuda:1", 1), ("cuda:0", 0), ("cpu", 2)])
def test_a_recording_is_decoded_on_the_models_gpu(gpus, monkeypatch, device, gpu):
    monkeypatch.setattr(loader, "pack", lambda clips, pinned: clips)  # pinning needs a GPU
    video = open_video(FIXTURES / "h264.mkv", decoder="nvdec")
    steps = Preprocessing(num_segments=2, size=16, crop_scale=1, mean=(0,) * 3, std=(1,) * 3)
    batches = loader.load_recording(video, [0, 1], steps, torch.device(device))
    assert len(next(batches)) == 2
    assert (gpus, torch.cuda.current_device()) == ([gpu], 2)


@pytest.mark.parametrize("helped", ["without a GPU"], indirect=True)
def test_a_run_decodes_on_its_own_gpu(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "join", lambda name: torch.device("cuda:1"))
    monkeypatch.setattr(trainer, "place", Mock())
    monkeypatch.setattr(trainer, "_fit", lambda *_: shared_out(FIXTURES / "h264.mkv", "nvdec"))
    data = write_colours(tmp_path / "data")
    tsm.train(data, tmp_path / "run", config=toy_config(), model=ColourModel())
    assert (gpus, torch.cuda.current_device()) == ([1], 2)


def test_a_missing_driver_is_named(monkeypatch, tmp_path, capsys):
    def missing(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    monkeypatch.setattr(nvdec_video, "_driver", nvdec_video._driver.__wrapped__)
    with pytest.raises(TSMError, match="NVIDIA_DRIVER_CAPABILITIES"):
        open_video(FIXTURES / "h264.mkv", decoder="nvdec")
    (table := tmp_path / "t.csv").write_text(f"path,label\n{FIXTURES / 'h264.mkv'},a\n")
    assert main(["prepare", str(table), str(tmp_path / "out"), "--data.decoder", "nvdec"]) == 1
    assert "libnvcuvid" in capsys.readouterr().err


def test_a_run_may_resume_without_the_gpus_help():
    nvdec, pyav, decord = (
        fixed_settings(load_config({"data.decoder": name})) for name in ("nvdec", "pyav", "decord")
    )
    assert nvdec == pyav != decord


def is_in_a_worker(video):
    return torch.utils.data.get_worker_info() is not None


@pytest.mark.parametrize("decoder", ["pyav", "nvdec"])
def test_large_videos_stay_in_the_process_that_reaches_the_gpu(decoder):
    sizes = dict.fromkeys("abc", LONG_BYTES) | {"x": 1, "y": 2}
    places = dict(map_videos(is_in_a_worker, sizes, 2, decoder))
    assert places == dict.fromkeys("abc", decoder == "pyav") | {"x": True, "y": True}
