import gc

import numpy as np
import pytest
import torch

import tsm
from tests.inference.model_files import noise, prepared, write_model
from tests.ops.checks import on_kernels
from tests.toys import ColourModel, colour_frames
from tsm.checkpoints.model_file import ModelInfo
from tsm.data.preprocessing import Preprocessing
from tsm.inference.engine import Engine
from tsm.inference.feed import Feed
from tsm.inference.recognizer import Recognizer
from tsm.video.pace import Pace

FRAMES = noise(9, 40, 50)


@pytest.fixture(scope="module", params=["resnet18", "mobilenetv2_050"])
def causal(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "causal.safetensors"
    return write_model(path, request.param, shift="causal", shift_ratio=0.25)


@pytest.fixture(scope="module")
def bidirectional(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("stream") / "model.safetensors")


def logits_of(stream, frames):
    return torch.stack([stream.push(frame) and stream.logits for frame in frames])


@torch.no_grad()
def logits_on_the_whole_clip(path, frames):
    recognizer = tsm.load(path, "cpu")
    model = tsm.TSM(**recognizer.model.architecture | {"num_segments": len(frames)}).eval()
    model.load_state_dict(recognizer.model.state_dict())
    clip = torch.cat([prepared(frame[None], recognizer._steps) for frame in frames])
    return model.classifier(model.backbone(clip))


def test_each_frames_logits_are_those_on_the_whole_clip(causal):
    recognizer = tsm.load(causal, "cpu")
    stream = recognizer.stream()
    assert stream.mode == "causal"
    expected = logits_on_the_whole_clip(causal, FRAMES)
    torch.testing.assert_close(logits_of(stream, FRAMES), expected, atol=1e-4, rtol=0)
    stream.reset()
    answers = [stream.push(frame) for frame in FRAMES[:4]]
    assert dict(answers[-1]) == pytest.approx(dict(recognizer.predict(FRAMES[:4])), abs=1e-4)


def assert_fast_streams_are_right(path, device, **options):
    """Two streams in turns, a change of the frames' size and a reset, to half precision."""
    frames = [*FRAMES[:5], *noise(4, 44, 36)]
    recognizer = tsm.load(path, device, **options)
    one, other = recognizer.stream(), recognizer.stream()
    pairs = [(logits_of(one, [frame]), other.push(frame[::-1])) for frame in frames]
    expected = logits_on_the_whole_clip(path, frames)
    forgetful = torch.cat([logits_on_the_whole_clip(path, [frame]) for frame in frames])
    tolerance = (forgetful - expected).abs().max().item() / 8
    logits = torch.cat([logits for logits, _ in pairs])
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    one.reset()
    torch.testing.assert_close(logits_of(one, frames[:2]), expected[:2], atol=tolerance, rtol=0)
    return one


@pytest.mark.gpu
def test_the_graph_computes_the_same_in_half_precision(causal):
    assert assert_fast_streams_are_right(causal, "cuda")._engine._graphs["_step"].popitem()[1]


def test_half_precision_on_a_cpu_computes_the_same(causal):
    assert_fast_streams_are_right(causal, "cpu", precision="fp16")


def tensor_bytes():
    gc.collect()
    storages = [
        x.untyped_storage()
        for x in gc.get_objects()
        if type(x) in (torch.Tensor, torch.nn.Parameter)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@on_kernels
def test_sixteen_streams_hold_one_copy_of_the_weights(causal, backend):
    recognizer, sizes, streams = tsm.load(causal, backend.device), [], []
    weights = sum(parameter.nbytes for parameter in recognizer.model.parameters())
    for count in 1, 15:
        streams += (started := [recognizer.stream() for _ in range(count)])
        for stream in started:
            logits_of(stream, FRAMES[: 3 if backend.device == "cuda" else 1])
        sizes.append(tensor_bytes())
    assert 0 < sizes[1] - sizes[0] < weights / 4


@pytest.mark.parametrize("backbone", ["resnet26", "resnet10t", "mobilenetv3_small_050"])
def test_folding_changes_neither_the_result_nor_the_model(backbone, backend, tmp_path):
    path = write_model(tmp_path / "model.safetensors", backbone, shift="causal")
    model, frames = tsm.load(path, backend.device).model, torch.randn(4, 1, 3, 32, 32)
    folded, memory, frames = Engine(model, "fp32"), [], frames.to(backend.device)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model.classifier(model.backbone(frames.flatten(0, 1)))
        for frame, truth in zip(frames, expected, strict=True):
            logits, memory = folded.step(frame, memory, 4)
            torch.testing.assert_close(logits[0], truth, atol=1e-3, rtol=0)
    saved = tsm.load(path, backend.device).model.state_dict()
    torch.testing.assert_close(model.state_dict(), saved, atol=0, rtol=0)
    backend.assert_ran("exchange_channels", *["stem_cells"] * (backbone == "resnet26"))


def test_any_other_model_slides_a_window(bidirectional, device):
    recognizer = tsm.load(bidirectional, device)
    stream = recognizer.stream()
    assert stream.mode == "window"
    for count, frame in enumerate(FRAMES, start=1):
        expected = recognizer.predict(FRAMES[max(count - 4, 0) : count])
        assert dict(stream.push(frame)) == pytest.approx(dict(expected), abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"heads": ["context"]}, {"non_local": ["layer2"]}, {"temporal_pool": True}]
)
def test_a_causal_shift_is_not_enough(options, tmp_path):
    path = write_model(tmp_path / "model.safetensors", shift="causal", **options)
    assert tsm.load(path, "cpu").stream().mode == "window"


def test_a_hook_is_not_bypassed(causal):
    recognizer = tsm.load(causal, "cpu")
    recognizer.model.register_forward_hook(lambda module, inputs, out: torch.ones_like(out))
    stream = recognizer.stream()
    assert stream.mode == "window"
    assert logits_of(stream, FRAMES[:2]).eq(1).all()


@pytest.mark.parametrize("kind", ["causal", "window"])
def test_streams_share_a_model_and_nothing_else(kind, causal, bidirectional):
    recognizer = tsm.load(causal if kind == "causal" else bidirectional, "cpu")
    alone = logits_of(recognizer.stream(), FRAMES[:5])
    one, other, buffer = recognizer.stream(), recognizer.stream(), np.empty_like(FRAMES[0])
    for frame, expected in zip(FRAMES, alone, strict=False):
        buffer[:] = frame  # as a camera's driver does
        with torch.inference_mode():
            one.push(buffer)
        other.push(255 - frame)
        assert torch.equal(one.logits, expected)
    one.reset()
    assert one.logits is None and torch.equal(logits_of(one, FRAMES[:5]), alone)


@pytest.fixture
def colours():
    model = ColourModel().eval()
    model.linear.load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.zeros(3)})
    steps = Preprocessing(num_segments=1, size=4, crop_scale=1, mean=[0] * 3, std=[1] * 3)
    classes = ["red", "green", "blue"]
    info = ModelInfo(architecture=None, classes=classes, preprocessing=steps, clip_seconds=0.5)
    return Recognizer(model, info, "auto")


def test_smoothing_outvotes_a_flicker_and_doubt_is_no_action(colours):
    stream = colours.stream(smoothing=3, threshold=0.5, top_k=1)
    answers = [stream.push(colour_frames(name)[0]) for name in ["red", "red", "green", "blue"]]
    assert [answer[0][0] for answer in answers] == ["red", "red", "red", "no action"]
    assert answers[-1] == [("no action", pytest.approx(2 / 3))]


def test_frames_with_times_are_taken_at_the_pace_of_training(colours):
    stream, names = colours.stream(), ["red", "green", "green", "blue"]
    answers = map(stream.push, [colour_frames(name)[0] for name in names], [7, 7.3, 7.5, 7.9])
    assert [answer[0][0] for answer in answers] == ["red", "red", "green", "green"]
    with pytest.raises(tsm.TSMError, match="never go back"):
        stream.push(colour_frames("red")[0], 1.0)


def test_the_pace_neither_drifts_nor_bursts():
    pace = Pace(0.25)
    assert sum(pace.admits(n / 30) for n in range(3000)) == 400
    assert [pace.admits(time) for time in (200, 200.1, 200.2, 200.3)] == [True, False, False, True]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, [FRAMES], r"\[H, W, 3\], not uint8 \[9, 40, 50, 3\]"),
        ({}, [FRAMES[0] / 255], "not float64"),
        ({}, [None], "not NoneType"),
        ({}, [FRAMES[0], float("nan")], "time"),
        ({"smoothing": 0}, [], "smoothing"),
        ({"threshold": 2}, [], "threshold"),
        ({"threshold": None}, [], "threshold"),
        ({"top_k": 0}, [], "top_k"),
    ],
)
def test_bad_arguments_are_named(colours, options, arguments, message):
    with pytest.raises(tsm.TSMError, match=message):
        colours.stream(**options).push(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("framing", [{}, {"fit": "stretch", "region": [0.2, 0.1, 0.9, 0.6]}])
def test_a_replayed_feed_gives_what_packing_does(framing):
    steps = Preprocessing(
        num_segments=1, size=16, crop_scale=0.8, mean=[0.5] * 3, std=[0.2] * 3, **framing
    )
    feed = Feed(steps, torch.device("cuda"))
    for frame in [*FRAMES[:3], *noise(3, 44, 36)[:, :, ::2]]:
        with torch.inference_mode(feed._graph is None):
            found = feed(torch.from_numpy(frame)).cpu()
        torch.testing.assert_close(found, prepared(frame[None], steps), atol=1e-3, rtol=0)
    assert feed._graph
