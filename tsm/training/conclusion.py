"""Ends a run: chooses thresholds, scores the saved model and writes the report."""

from dataclasses import replace
from typing import get_args

from tsm.checkpoints.model_file import MODEL_FILE, save_model
from tsm.checkpoints.thresholds import Mode
from tsm.distributed import everyone, first_only
from tsm.evaluation.calibration import calibrated
from tsm.evaluation.events import Detections
from tsm.evaluation.metrics import describe_events, describe_scores
from tsm.evaluation.report import REPORT_FILE, write_report
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.subject import Subject
from tsm.evaluation.tables import write_tables
from tsm.progress import say
from tsm.training.record import Record
from tsm.training.run_folder import write_metrics


def conclude(subject: Subject, scorer: Scorer | None, iou: float, record: Record) -> None:
    out, metrics, split, skipped = record.out, record.metrics, subject.split, subject.skipped
    predictions, frames, title = None, None, out.name
    if scorer:
        predictions, frames = scorer.predict(subject.engine, backwards=True), scorer.frames
        metrics |= {split: predictions.final_scores(), "reversed_top1": predictions.backward_top1()}
        metrics["absent_classes"] = predictions.absent_classes
        say(f"{split} {describe_scores(metrics[split], predictions.absent_classes)}")
        title = f"{out.name}: epoch {metrics['saved_epoch']} on the {split} videos"
    detections = _find_events(subject, iou, record) if split in subject.catalog.extents else None
    skipped.merge(everyone(lambda: skipped))
    metrics["skipped"] = len(skipped)
    first_only(lambda: write_metrics(out, metrics))
    first_only(lambda: write_tables(out, predictions, detections))
    first_only(lambda: write_report(out, title, metrics["epochs"], predictions, frames, detections))
    if skipped:
        say(f"Skipped {len(skipped)} missing or unreadable video(s).")
    say(f"The report is {out / REPORT_FILE}")


def _find_events(subject: Subject, iou: float, record: Record) -> Detections:
    """Stores thresholds from the validation recordings, and scores them in both modes."""
    info, split, modes = subject.info, subject.split, get_args(Mode)
    tracks = {}
    if "val" in subject.catalog.extents:
        tracks = {mode: replace(subject, split="val").tracks(mode) for mode in modes}
    if any(track.recording.events for track in tracks.get("recorded", ())):
        info = calibrated(info, tracks, iou)
        first_only(lambda: save_model(record.out / MODEL_FILE, subject.model, info))
        flattery = ", which flatters their scores" if split == "val" else ""
        say(f"Chose the events' thresholds on the validation recordings{flattery}.")
    else:
        say("There are no validation events to choose thresholds by; `tsm calibrate` can, later.")
    if split != "val":
        tracks = {mode: subject.tracks(mode) for mode in modes}
    recorded, live = (Detections(tracks[mode], info, mode, iou) for mode in modes)
    for name, detections in ("events", recorded), ("live_events", live):
        record.metrics[name] = detections.scores()
        say(f"{split} {describe_events(record.metrics[name])}")
    return recorded
