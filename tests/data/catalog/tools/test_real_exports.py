"""Other people's files, as their tools wrote them."""

from collections import Counter

import pytest

import tsm
from tests.data.catalog.reading import rows_of
from tsm.config import DataConfig
from tsm.data.catalog import intervals
from tsm.data.catalog.sources import read_catalog

WALKS = {"caminado atras": 10, "caminando adelante": 13, "girando": 23, "parado": 28}
WALKS |= {"parandose": 19, "sentado": 22, "sentandose": 11}
PHASES = {"hold": 18, "part.retraction": 1, "preparation": 20, "retraction": 1, "stroke": 19}
# Of those listed, 2 high jumps, 2 penalties and 3 throws of the discus lie past the end.
SPORTS = {"Billiards": 86, "CricketBowling": 4, "CricketShot": 3, "GolfSwing": 18, "HighJump": 6}
SPORTS |= {"JavelinThrow": 12, "Shotput": 14, "SoccerPenalty": 7, "TennisSwing": 53}
SPORTS |= {"ThrowDiscus": 20, "VolleyballSpiking": 1}
SHORT, LONG = "video_test_25fps_180s.mp4", "video_test_25fps_360s.mp4"


@pytest.fixture
def exports(external_data):
    return external_data / "data/label_tools"


@pytest.mark.parametrize(
    ("file", "labels_from", "counts", "classes", "first"),
    [
        (
            "label_studio/timeline_labels.json",
            None,
            (11, 126),
            WALKS,
            ("Video_1.mp4", "parandose", 17 / 24, 37 / 24),
        ),
        (
            "cvat/behaviour_attribute.xml",
            None,
            (1, 1),
            {"Graze": 1},
            ("43.mp4", "Graze", 0, 91 / 30),
        ),
        (
            "cvat/behaviour_attribute.xml",
            "label",
            (1, 1),
            {"Zebra": 1},
            ("43.mp4", "Zebra", 0, 91 / 30),
        ),
        (
            "cvat/tracks_outside_step.xml",
            None,
            (1, 3),
            {"II": 2, "klhg": 1},
            ("t.mp4", "II", 10 / 30, 13 / 30),
        ),
        (
            "elan/gesture_phases.eaf",
            "W-RGph",
            (1, 59),
            PHASES,
            ("elan-example1.mpg", "preparation", 0, 0.44),
        ),
        (
            "elan/class_in_tier_name.eaf",
            None,
            (1, 3),
            {"arms": 1, "lower_body": 1, "movement_in_trial": 1},
            ("Donner_g_ch1_g10_compr.mp4", "movement_in_trial", 1.163, 5.993),
        ),
        ("boris/project.boris", None, (3, 17), {"r": 2, "s": 15}, (LONG, "s", 3.3, 7.75)),
        ("boris/aggregated_boris9.csv", None, (2, 10), {"s": 10}, (SHORT, "s", 1.8, 8.125)),
        ("boris/aggregated_old_layout.tsv", None, (2, 10), {"s": 10}, (SHORT, "s", 1.8, 8.125)),
        (
            "via3/project.json",
            None,
            (10, 8),
            {"attach_defibrillator": 1, "cpr": 5, "ventilate_bvm": 2},
            ("GX010305_clipped_with_audio.mp4", "cpr", 9.02, 53.77442),
        ),
        (
            "via3/temporal_segments_edited.csv",
            None,
            (1, 3),
            {"Normal": 1, "Shoplifting": 2},
            ("test.mp4", "Shoplifting", 0.10642, 7.16892),
        ),
        (
            "activitynet/thumos14_excerpt.json",
            None,
            (23, 231),
            SPORTS,
            ("video_test_0000004", "CricketBowling", 0.2, 1.1),
        ),
    ],
)
def test_each_file_reads_as_its_tool_meant(exports, file, labels_from, counts, classes, first):
    report = tsm.inspect(exports / file, config={"data.labels_from": labels_from})
    assert (report["recordings"], report["intervals"]) == counts
    assert {name: events["count"] for name, events in report["events"].items()} == classes
    catalog = read_catalog(exports / file, DataConfig(labels_from=labels_from))
    assert catalog.has_intervals and catalog.classes == sorted(classes)
    assert rows_of(catalog, list(catalog.splits)[-1])[0] == first


def test_charades(exports):
    catalog = read_catalog(exports / "charades", DataConfig(group_by="subject"))
    assert (catalog.tally.recordings, catalog.tally.intervals) == (200, 1266)
    assert len(catalog.classes) == 147 and rows_of(catalog)[0] == ("46GP8", "c092", 11.9, 21.2)
    assert Counter(row.label for row in catalog.splits["all"])["no action"] == 7
    assert catalog.tally.left_out == {intervals.REVERSED: 2}
    assert catalog.tally.shortened == {intervals.ENDS_LATE: 358}  # and both reversed ones
    assert catalog.groups["46GP8"] == "HR43"


def test_thumos_trains_on_its_validation_videos(exports, caplog):
    catalog = read_catalog(exports / "activitynet/thumos14_excerpt.json")
    videos = {split: len({row.name for row in rows}) for split, rows in catalog.splits.items()}
    assert videos == {"train": 12, "test": 11} and "validation videos are trained on" in caplog.text
    assert catalog.tally.left_out == {intervals.LATE: 7}


@pytest.mark.parametrize("file", ["project.boris", "aggregated_boris9.csv"])
def test_boris_times_start_again_in_the_second_video(exports, file):
    assert (LONG, "s", 47.805, 73.53) in rows_of(read_catalog(exports / "boris" / file))


def test_a_file_of_many_tiers_names_them(exports):
    with pytest.raises(tsm.TSMError, match=r"(?s)--data\.labels_from.*W-RGph: 'preparation'"):
        read_catalog(exports / "elan/gesture_phases.eaf")
    for tier, count in ("K-RGph", 3), ("W-Words", 97), ("W-POS", 97):
        catalog = read_catalog(exports / "elan/gesture_phases.eaf", DataConfig(labels_from=tier))
        assert catalog.tally.intervals == count


def test_a_document_that_is_cut_short_is_named(exports, tmp_path):
    files = [f for f in exports.glob("*/*") if f.suffix in (".boris", ".eaf", ".json", ".xml")]
    assert len(files) == 8
    for file in files:
        (tmp_path / file.name).write_bytes(file.read_bytes()[:-200])
        with pytest.raises(tsm.TSMError, match=f"{file.name}.*cut short or damaged"):
            read_catalog(tmp_path / file.name)
