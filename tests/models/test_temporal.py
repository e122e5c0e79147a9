import pytest
import torch
from torch.nn import functional as F

import tsm
from tests.models.weights import randomised
from tsm.models.temporal import NonLocal, TemporalPool


def as_volumes(frames, num_segments):
    return frames.unflatten(0, (-1, num_segments)).transpose(1, 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affinity", ["embedded_gaussian", "gaussian", "dot_product"])
def test_non_local_follows_its_formula(affinity, layout, device):
    layer = randomised(NonLocal(8, 3, affinity)).double().eval().to(device)
    x = torch.randn(6, 8, 5, 4, dtype=torch.float64, device=device).to(memory_format=layout)
    query = as_volumes(layer.query(x), 3).flatten(2)
    key, value = (
        F.max_pool3d(as_volumes(conv(x), 3), (1, 2, 2)).flatten(2)
        for conv in (layer.key, layer.value)
    )
    pairs = query.mT @ key
    pairs = pairs / pairs.shape[2] if affinity == "dot_product" else pairs.softmax(2)
    gathered = (value @ pairs.mT).unflatten(2, (3, 5, 4)).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(layer(x), x + layer.norm(layer.out(gathered)))


@pytest.mark.parametrize("frames", [1, 4, 5])
def test_temporal_pool_is_a_maximum_over_time(frames, device):
    x = torch.randn(2 * frames, 6, 3, 2, device=device)
    clips = x.unflatten(0, (2, frames))
    maxima = [clips[:, max(t - 1, 0) : t + 2].amax(dim=1) for t in range(0, frames, 2)]
    pooled = TemporalPool(frames)(x.to(memory_format=torch.channels_last))
    assert torch.equal(pooled, torch.stack(maxima, dim=1).flatten(0, 1))
    assert pooled.is_contiguous(memory_format=torch.channels_last)


def test_the_papers_non_local_blocks_rename_nothing_and_start_as_the_identity():
    plain, model = randomised(tsm.TSM(3, "resnet34", 2)), tsm.TSM(3, "resnet34", 2, non_local=True)
    added, dropped = model.load_state_dict(plain.state_dict(), strict=False)
    assert not dropped and all(".non_local" in name for name in added)
    children = [name for name, _ in model.backbone.layer2.named_children()]
    assert children == ["0", "non_local0", "1", "2", "non_local2", "3"]
    assert model.architecture["non_local"][2:] == ["layer3.0", "layer3.2", "layer3.4"]
    clips = torch.randn(1, 2, 3, 32, 32)
    torch.testing.assert_close(model.eval()(clips), plain.eval()(clips), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("frames", [4, 5])
def test_clips_do_not_mix_after_pooling(frames):
    options = {"non_local": ["layer1", "layer2"], "temporal_pool": True, "heads": ["adaptive"]}
    model = randomised(tsm.TSM(3, "resnet10t", frames, **options)).double().eval()
    clips = torch.randn(2, frames, 3, 32, 32, dtype=torch.float64)
    torch.testing.assert_close(model(clips), torch.cat([model(clip[None]) for clip in clips]))


def test_frames_too_small_for_a_non_local_block_are_named():
    with pytest.raises(tsm.TSMError, match="use larger frames"):
        tsm.TSM(2, "resnet10t", 2, non_local=True)(torch.zeros(1, 2, 3, 16, 16))
