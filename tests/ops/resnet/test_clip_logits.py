import pytest
import torch

from tests.ops.checks import assert_same, laid_out, on_kernels, whole_numbers
from tsm.ops.resnet._clip_logits import clip_logits


def draw(backend, clips, frames, channels, classes):
    shapes = (clips, frames, channels), (classes, channels), (classes,)
    return [whole_numbers(shape, torch.float32, backend.device) for shape in shapes]


def expected(features, weight, bias):
    logits = features.double().mean(1) @ weight.double().T
    return (logits if bias is None else logits + bias).float()


@on_kernels
@pytest.mark.parametrize("sizes", [(1, 1, 4, 1), (3, 8, 512, 7), (2, 16, 2060, 8)], ids=str)
def test_classifies_the_mean_of_the_frames(backend, sizes):
    operands = draw(backend, *sizes)
    assert_same(clip_logits(*operands), expected(*operands))
    assert backend.launched == ["clip_logits"]


@on_kernels
def test_a_nan_stays_in_its_clip(backend):
    features, weight, bias = draw(backend, 3, 3, 64, 5)
    features[1, 2, 63] = torch.nan
    assert clip_logits(features, weight, bias).isnan().sum(1).tolist() == [0, 5, 0]


@on_kernels
def test_leaves_to_torch_what_is_not_in_packs(backend):
    features, weight, bias = draw(backend, 2, 4, 8, 3)
    for operands in [
        (features, weight, None),
        (features, weight.as_subclass(type("Subclass", (torch.Tensor,), {})), bias),
        (features[:0], weight, bias),
        (features[:, :1].expand_as(features), weight, bias),
        (features, laid_out(weight, "offset"), bias),
        (features, weight, laid_out(bias, "sliced")),
        draw(backend, 2, 4, 6, 3),
    ]:
        assert_same(clip_logits(*operands), expected(*operands))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        clip_logits(features, weight[:, :4].contiguous(), bias)
    assert not backend.launched
