import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.toys import write_colours
from tsm import TSMError
from tsm.data import BatchTransform, VideoDataset, collate


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_colours(folder / "train", per_class=2)
    write_colours(folder / "test", per_class=1, classes=["red"])
    return folder


def augmented(data, seed=0):
    return VideoDataset(data, "train", augment=True, size=16, mirror=True, seed=seed)


def epochs(dataset, **options):
    loader = DataLoader(dataset, batch_size=4, collate_fn=collate, **options)
    results = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        results.append(torch.cat([BatchTransform("cpu")(batch)[0] for batch in loader]))
    return torch.stack(results)


def test_draws_depend_on_seed_and_epoch_alone(data):
    first = epochs(augmented(data))
    torch.manual_seed(1)
    assert torch.equal(first, epochs(augmented(data)))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, epochs(augmented(data, seed=1)))


def test_jitter_changes_only_training_clips(data):
    def clips(**options):
        return epochs(VideoDataset(data, "test", size=16, **options))

    assert torch.equal(clips(jitter=0.4), clips())
    assert (clips(jitter=0.4, augment=True) - clips(augment=True)).abs().mean() > 0.05


def test_without_augmentation_every_epoch_is_the_same(data):
    first, second = epochs(VideoDataset(data, "train", num_segments=20, size=16))
    assert first.shape == (6, 20, 3, 16, 16)
    assert torch.equal(first, second)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_epoch_reaches_persistent_workers(data, start):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    assert torch.equal(epochs(augmented(data), **options), epochs(augmented(data)))


def test_distributed_samplers_see_the_same_clips(data):
    dataset = augmented(data)
    for rank in range(2):
        share = epochs(dataset, sampler=DistributedSampler(dataset, 2, rank, shuffle=False))
        assert torch.equal(share, epochs(dataset)[:, rank::2])


def test_labels_are_matched_by_name(data):
    assert VideoDataset(data, "test").classes == ["blue", "green", "red"]
    assert VideoDataset(data, "test").labels == [2]
    assert VideoDataset(data / "test", classes=["pink", "red"]).labels == [1]
    with pytest.raises(TSMError, match="class 'red', which is not one of the model's"):
        VideoDataset(data, "test", classes=["pink", "blue"])


@pytest.mark.parametrize("split", [None, "val"])
def test_a_missing_split_lists_those_present(data, split):
    with pytest.raises(TSMError, match="one of train, test"):
        VideoDataset(data, split)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_video_is_named_without_a_traceback(tmp_path, workers):
    (write_colours(tmp_path, per_class=1) / "red/broken.mp4").write_text("not a video")
    with pytest.raises(TSMError, match=r"broken\.mp4") as caught:
        epochs(VideoDataset(tmp_path, size=16), num_workers=workers)
    assert "Traceback" not in str(caught.value)


def test_a_list_of_paths_is_told_how_to_choose_videos(data):
    with pytest.raises(TSMError, match=r"not a list; .* CSV file"):
        VideoDataset(list(data.rglob("*.mp4")))
