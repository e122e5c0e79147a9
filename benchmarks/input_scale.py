"""How the input holds up with long recordings, long lists and long runs. It needs no GPU."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import av
import torch

from benchmarks.findings import Findings
from benchmarks.input_feed import Setup, augmented
from tsm.config import Config, TrainConfig
from tsm.data import VideoDataset, open_video
from tsm.data.catalog.listing import Catalog, Example
from tsm.data.catalog.sources import read_catalog
from tsm.data.skipping import Skipped
from tsm.training.batches import training_batches
from tsm.training.splits import new_splits

TIMES_SHORT_FILE = 2
ROWS, READY_SECONDS = 250_000, 10
CLIPS_READ, FLAT_MEGABYTES = 20_000, 10
ROWS_A_FOLDER = 1000


def cpu_seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def hour(setup: Setup, clips: int = 20) -> Findings:
    """The long file is the short one over and over; its clips start anywhere in a repeat."""
    short, long = setup.clips[0].absolute(), setup.scratch / "hour.mp4"
    seconds = open_video(short).duration
    assert seconds
    with av.open(long, "w") as target:
        for repeat in range(round(3600 / seconds)):
            with av.open(short) as source:
                video = source.streams.video[0]
                if not repeat:
                    stream = target.add_stream_from_template(video)
                shift = repeat * (video.duration or 0)
                for packet in source.demux(video):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        target.mux(packet)

    def costs(examples: list[Example]) -> list[float]:
        dataset = augmented(Catalog(setup.scratch, ["a"], {"all": examples}))
        return [1000 * cpu_seconds(partial(dataset.__getitem__, i)) for i in range(len(dataset))]

    starts = [3500 * n / clips + n for n in range(clips + 1)]
    first, *others = costs([Example(long.name, "a", start, start + seconds) for start in starts])
    ours, base = (
        statistics.fmean(others),
        statistics.fmean(costs([Example(str(short), "a")] * clips)),
    )
    yield f"the first clip, which indexes the file, takes {first:.0f} ms of CPU", None
    yield (
        f"later ones {ours:.0f} ms, and {base:.0f} from the short file: {ours / base:.2f} times",
        ours <= TIMES_SHORT_FILE * base,
    )


def write_list(folder: Path, video: Path, rows: int) -> Path:
    """A CSV of distinct paths that all exist. The folders are links to one, to spare the disk."""
    (folder / "files").mkdir(parents=True)
    names = [f"video_{n:06}{video.suffix}" for n in range(ROWS_A_FOLDER)]
    for name in names:
        (folder / "files" / name).symlink_to(video.absolute())
    with (folder / "list.csv").open("w", encoding="utf-8") as file:
        file.write("path,label\n")
        for n in range(rows // ROWS_A_FOLDER):
            (folder / f"part_{n}").symlink_to("files")
            file.writelines(f"part_{n}/{name},class {i % 400}\n" for i, name in enumerate(names))
    return folder / "list.csv"


def lists(setup: Setup) -> Findings:
    """What `tsm train` does for each row: read, split, look for the file, build the datasets."""

    def get_ready(data: Path) -> list[VideoDataset]:
        catalog, _ = new_splits(read_catalog(data), Config(), data.parent)
        return [VideoDataset(catalog, split) for split in catalog.splits]

    small, large = (
        cpu_seconds(partial(get_ready, write_list(setup.scratch / str(n), setup.clips[0], n)))
        for n in (ROWS, 10 * ROWS)
    )
    yield f"{ROWS:,} rows are ready in {small:.1f} s of CPU", small < READY_SECONDS
    yield (
        f"{10 * ROWS:,} rows in {large:.1f} s: {large / small:.1f} times as long",
        large < 10 * READY_SECONDS,
    )


def memory(setup: Setup) -> Findings:
    """One worker's own memory, which includes each page that it has copied from its parent."""
    prepared = setup.prepare(setup.copies(2))
    data = write_list(setup.scratch / "list", prepared.path_of(prepared.names()[0]), ROWS)
    dataset, cpu = augmented(read_catalog(data)), torch.device("cpu")
    batches = training_batches(
        dataset, TrainConfig(epochs=1, batch_size=10), 1, cpu, Skipped(1, 0, "")
    )
    sizes = []
    for number, _ in enumerate(islice(batches, CLIPS_READ // 10), 1):
        if number % 10 == 0:
            (worker,) = multiprocessing.active_children()
            sizes.append(_own_megabytes(worker.pid))
    tenth = len(sizes) // 10
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    yield (
        f"a worker holds {early:.0f} MB in the second tenth of {CLIPS_READ:,} clips, "
        f"and {late:.0f} MB in the last",
        late - early < FLAT_MEGABYTES,
    )


def _own_megabytes(pid: int | None) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text(encoding="ascii").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000
