"""Whatever a training loop does, replayed graphs give the bits that launching each kernel gives."""

import gc
import pickle
import weakref
from copy import deepcopy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tsm
from tests.models.networks import small_tsm
from tests.ops.checks import assert_same, on_gpu
from tsm.models.fast import replay

pytestmark = on_gpu


def loss_of(model, clips=2, dtype=torch.bfloat16):
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        return model(torch.randn(clips, 3, 3, 32, 32, device="cuda")).float().square().mean()


def train(model, steps=4, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, **options).backward()
        optimizer.step()


def accumulate(model):
    for _ in range(3):
        loss_of(model).backward()


def two_views(model):
    (loss_of(model) + 2 * loss_of(model)).backward()


def two_backward_passes(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss_of(model).backward()
    (3 * loss).backward()


def a_forward_pass_is_dropped(model):
    loss_of(model)
    train(model, 1)


def a_short_last_batch(model):
    train(model, 1, clips=1)
    train(model)


def validation(model):
    with torch.no_grad():
        loss_of(model.eval())
    train(model.train(), 1)


def freezing(model):
    model.backbone.layer1.eval()
    train(model)
    model.backbone.conv1.requires_grad_(False)
    train(model)


def frozen_stages(model):
    for name in "conv1", "bn1", "layer1", "layer3":
        model.backbone.get_submodule(name).requires_grad_(False)
    train(model)


def some_gradients(model):
    weight = model.backbone.layer3[0].conv1.weight
    (weight.grad,) = torch.autograd.grad(loss_of(model), weight)
    accumulate(model)


def new_weights(model):
    model.load_state_dict(small_tsm().cuda().state_dict(), assign=True)
    train(model)


def new_settings(model):
    model.backbone.bn1.momentum = 0.5
    train(model)
    model.backbone.layer2[0].conv1.shift.direction = "causal"
    train(model)
    train(model, dtype=torch.float32)


def hooks(model):
    model.backbone.conv1.weight.register_hook(lambda grad: 2 * grad)
    train(model, clips=3)
    model.backbone.layer3.register_forward_hook(lambda module, inputs, out: 2 * out)
    train(model, clips=3)


def checkpointing(model):
    loss_of(lambda clips: checkpoint(model, clips, use_reentrant=False)).backward()


@pytest.mark.parametrize(
    "loop",
    [
        *(train, accumulate, two_views, two_backward_passes, a_forward_pass_is_dropped),
        *(
            a_short_last_batch,
            validation,
            freezing,
            frozen_stages,
            some_gradients,
            new_weights,
            new_settings,
            hooks,
            checkpointing,
        ),
    ],
)
def test_a_loop_ends_as_it_would_without_graphs(backend, monkeypatch, loop, backbone="resnet18"):
    def outcome():
        torch.manual_seed(0)
        model = small_tsm(backbone).cuda()
        train(model)
        loop(model)
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    replays, apply = [], replay._Replay.apply
    monkeypatch.setattr(replay._Replay, "apply", lambda *args: replays.append(1) or apply(*args))
    monkeypatch.setattr(replay, "_LATER_REPEATS", 3)
    replayed = outcome()
    assert len(replays) >= 2 + (loop is not checkpointing)  # two come before the loop
    replays.clear()
    monkeypatch.setattr(replay, "_may_capture", lambda *_: False)
    assert_same(replayed, outcome())
    assert not replays


def test_folded_bottlenecks_do_too(backend, monkeypatch):
    test_a_loop_ends_as_it_would_without_graphs(backend, monkeypatch, frozen_stages, "resnet26")


def test_a_stage_hands_over_its_gradients_before_the_next_is_replayed(backend, monkeypatch):
    """So DDP's all-reduce runs beside the backward pass."""
    model, events = small_tsm().cuda(), []
    train(model)
    for name in "layer4", "layer2", "bn1":
        parameter = next(model.backbone.get_submodule(name).parameters())
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: events.append(name))
    loss, launch = loss_of(model), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: events.append(0) or launch(g))
    loss.backward()
    assert events == [0, "layer4", 0, 0, "layer2", 0, 0, "bn1"]


def test_a_replay_launches_nothing_and_the_model_can_be_copied(backend):
    model = small_tsm().cuda()
    train(model)
    backend.launched.clear()
    a_forward_pass_is_dropped(model)
    assert not backend.launched
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(copy.state_dict(), model.state_dict())


def test_misuse_is_an_error_as_it_is_without_graphs(backend):
    model = small_tsm().cuda()
    train(model)
    with pytest.raises(tsm.TSMError, match="fused = False"):
        torch.autograd.grad(loss_of(model), model.backbone.bn1.weight, create_graph=True)
    gc.collect()
    loss = loss_of(model)
    model.backbone.bn1.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_graph_without_memory_to_spare(backend, monkeypatch):
    monkeypatch.setattr(replay, "_spare_bytes", lambda device: 2**20)
    model = small_tsm().cuda()
    train(model)
    assert replay._HISTORIES[model.backbone].graphs is None


@pytest.mark.parametrize(
    ("steps", "wait"), [(4, replay._LATER_REPEATS), (20, replay._FIRST_REPEATS)]
)
def test_the_next_graph_comes_soon_only_if_the_last_has_paid(backend, steps, wait):
    model = small_tsm().cuda()
    train(model, steps)
    history = replay._HISTORIES[model.backbone]
    train(model, wait - 1, clips=1)
    assert history.graphs is None
    train(model, 1, clips=1)
    assert len(history.graphs.frames) == 3


def test_a_short_last_batch_needs_no_more_memory_than_a_full_one(backend):
    model = small_tsm().cuda()
    train(model, clips=512)
    assert replay._HISTORIES[model.backbone].graphs
    torch.cuda.reset_peak_memory_stats()
    full = torch.cuda.memory_reserved()
    train(model, 1, clips=511)
    assert torch.cuda.max_memory_reserved() <= 1.05 * full  # the batch itself comes first


def a_larger_batch(model):
    train(model, 1, clips=3)
    return model


def unfused(model):
    model.fused = False
    train(model, 1)
    return model


def frozen(model):
    model.backbone.requires_grad_(False)
    train(model, 1)
    return model


@pytest.mark.parametrize(
    "change", [a_larger_batch, unfused, frozen, torch.nn.Module.cpu, lambda model: None]
)
def test_graphs_that_are_of_no_more_use_are_freed(backend, change):
    model = small_tsm().cuda()
    train(model)
    graphs = weakref.ref(replay._HISTORIES[model.backbone].graphs)
    model = change(model)
    gc.collect()
    assert graphs() is None
