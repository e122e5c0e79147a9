import pytest

from tests.toys import write_colours
from tsm import TSMError
from tsm.data import VideoDataset
from tsm.data.catalog.sources import read_catalog
from tsm.data.directions import mirrored_labels


def test_names_in_any_style_are_paired():
    names = ["SwipeLeft", "upright", "draw_counter_clockwise", "SwipeRight", "draw_clockwise"]
    assert mirrored_labels([*names, "falls right out"]) == [3, 1, 4, 0, 2, 5]
    with pytest.raises(TSMError, match="swap_directions"):
        mirrored_labels(["clap", "wave"])


@pytest.mark.parametrize(
    ("name", "pairs"),
    [("ssv2", {(86, 87), (93, 94), (166, 167)}), ("jester", {(0, 1), (6, 7), (14, 15)})],
)
def test_the_benchmarks_pairs(external_data, name, pairs):
    labels = mirrored_labels(read_catalog(external_data / "data/annotations" / name).classes)
    assert {(label, twin) for label, twin in enumerate(labels) if label < twin} == pairs


def test_a_mirrored_clip_has_the_other_label(tmp_path):
    write_colours(tmp_path, per_class=1, classes=["blue", "red"])
    (tmp_path / "blue").rename(tmp_path / "left")
    (tmp_path / "red").rename(tmp_path / "right")
    dataset = VideoDataset(tmp_path, augment=True, mirror=True, swap_directions=True, size=8)
    clips = [dataset.set_epoch(epoch) or dataset[0] for epoch in range(12)]
    assert {(clip.view.mirror, clip.label) for clip in clips} == {(False, 0), (True, 1)}
