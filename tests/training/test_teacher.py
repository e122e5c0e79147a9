import signal

import pytest
import torch
from torch.nn.functional import interpolate

import tsm
from tests.models.weights import randomised
from tests.toys import COLOURS, ColourModel, colour_frames, write_colours
from tests.training.runs import train, write_teacher
from tsm.checkpoints.own_model import describe
from tsm.config import TrainConfig
from tsm.models.tasks import MULTI_LABEL, ONE_CLASS
from tsm.training.step import TrainingStep
from tsm.training.teacher import Teacher


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("task", [ONE_CLASS, MULTI_LABEL], ids=["one class", "multi-label"])
def test_the_gradient_pulls_towards_the_teachers_probabilities(task):
    logits, teacher = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    task.distillation_loss(logits, teacher, 2).backward()
    gap = task.probabilities(logits.detach() / 2) - task.probabilities(teacher / 2)
    torch.testing.assert_close(logits.grad, 2 * gap / 4)


def test_a_teacher_gets_its_own_size_and_normalisation_and_answers_by_name(tmp_path, device):
    model = randomised(tsm.TSM(4, "test_resnet", 2)).eval()
    own = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.4, 0.3]}
    path = tsm.save(model, tmp_path / "t.safetensors", ["red", "x", "blue", "green"], 24, **own)
    student = describe(ColourModel(), [*COLOURS], 16, num_segments=2, mean=[0.5] * 3, std=[0.2] * 3)
    pixels = torch.rand(2, 2, 3, 16, 16)
    frames = interpolate(pixels.flatten(0, 1), 24, mode="bilinear").unflatten(0, (2, 2))
    mean, std = torch.tensor([*own.values()])[..., None, None]
    expected = model((frames - mean) / std)[:, [2, 3, 0]]
    teacher = Teacher(str(path), student, torch.device(device), "fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):  # on a GPU the last is a graph's
            logits = teacher(((pixels - 0.5) / 0.2).to(device))
            torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_the_teacher_sees_the_mixed_clips_and_has_its_share_of_the_loss():
    model, seen, answer = ColourModel(), [], torch.randn(2, 3)
    model.register_forward_hook(lambda _, inputs, logits: seen.extend([inputs[0], logits]))
    config = TrainConfig(mixup=50.0, teacher_weight=1, temperature=3)
    step = TrainingStep(
        model, config, torch.device("cpu"), 1, 3, teacher=lambda x: seen.append(x) or answer
    )
    loss = step(clips := torch.randn(2, 2, 3, 4, 4), torch.tensor([0, 1]))
    taught, learnt, logits = seen
    assert torch.equal(taught, learnt) and not torch.equal(taught, clips)
    torch.testing.assert_close(loss, ONE_CLASS.distillation_loss(logits, answer, 3))


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_student_takes_on_the_teachers_answer(data, tmp_path, device, multi_label):
    teacher = write_teacher(tmp_path / "t.safetensors", multi_label=multi_label)
    settings = {"train__teacher_weight": 1, "data__multi_label": multi_label, "device": device}
    run = train(data, tmp_path / "run", train__teacher=teacher, data__val_fraction=0, **settings)
    student = tsm.load(run, "cpu", model=ColourModel())
    assert [student.predict(colour_frames(name))[0][0] for name in COLOURS] == ["red"] * 3


def test_resuming_is_exact_with_the_same_teacher_wherever_it_lies(data, tmp_path):
    teacher, run = write_teacher(tmp_path / "t.safetensors"), tmp_path / "run"
    settings = {"train__epochs": 2, "train__batch_size": 4, "train__mixup": 0.5}
    unbroken = train(data, tmp_path / "unbroken", train__teacher=teacher, **settings)
    with pytest.raises(SystemExit):
        stop = 4, lambda: signal.raise_signal(signal.SIGTERM)
        train(data, run, at_batch=stop, train__teacher=teacher, **settings)
    moved = teacher.rename(tmp_path / "moved.safetensors")
    write_teacher(teacher, background="other")
    with pytest.raises(tsm.TSMError, match="the teacher was a file with the hash"):
        train(data, run, resume=True, **settings)
    train(data, run, resume=True, train__teacher=moved, **settings)
    assert (run / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("teacher", "student", "message"),
    [
        ({"classes": ["red", "green", "pink"]}, {}, "does not know .?blue"),
        ({}, {"model__num_segments": 4}, "model.num_segments 2, and this run has 4"),
        ({"multi_label": True}, {}, "data.multi_label True"),
        ({}, {"train__teacher": "gone"}, "train.teacher: there is no model file gone"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(data, tmp_path, teacher, student, message):
    path = write_teacher(tmp_path / "t.safetensors", **teacher)
    with pytest.raises(tsm.TSMError, match=message):
        train(data, tmp_path / "run", **{"train__teacher": path} | student)
    assert not (tmp_path / "run").exists()
