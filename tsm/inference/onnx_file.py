"""The ONNX file: the names in its graph, its metadata, and what it may hold if we are to run it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.utils import Extractor

from tsm.checkpoints.model_file import METADATA_KEY, ModelInfo, parse_info
from tsm.errors import TSMError

VERSION = 3
MAX_BYTES = 2**31  # protobuf's limit

# A file with preprocessing goes through all of these in turn; any other from the clips to logits.
PIXELS, FRAMES, VIEWS, NORMALISED = "pixels", "frames", "views", "normalised"
CLIPS, FRAME, LOGITS, PROBABILITIES = "clips", "frame", "logits", "probabilities"
# A streaming step returns each such input's successor under its name after NEXT.
CACHE, HISTORY, NEXT = "cache_", "history", "next_"


@dataclass(frozen=True, kw_only=True)
class Form:
    streaming: bool
    takes_pixels: bool = False
    int8: bool = False

    @property
    def network_input(self) -> str:
        return FRAME if self.streaming else CLIPS


def encode(model: onnx.ModelProto, info: ModelInfo, form: Form) -> bytes:
    steps = info.preprocessing
    # Readers of version 1 take the frame's centre and the softmax, and of 2 preprocess themselves.
    version = 2 if info.multi_label or steps.region or steps.fit != "crop" else 1
    metadata = {"version": 3 if form.takes_pixels else version, **asdict(form), **asdict(info)}
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model.SerializeToString()


class OnnxFile:
    """A file that tsm exported. `content` stands in for one that is yet to be written."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        try:
            self._model = onnx.load_model_from_string(self._read() if content is None else content)
        except DecodeError:
            raise self.damaged("it does not parse") from None
        self.info, self.form = self._parse_metadata()
        for message in _messages(self._model):
            self._refuse_outside_help(message)
        inputs = (value.name for value in self._model.graph.input)
        self.caches = [name for name in inputs if str(name).startswith(CACHE)]

    def part(self, inputs: list[str], outputs: list[str]) -> bytes:
        """The nodes between these tensors, as a model of their own."""
        return Extractor(self._model).extract_model(inputs, outputs).SerializeToString()

    def damaged(self, reason: object) -> TSMError:
        return TSMError(
            f"{self.path} is damaged or was not written by `tsm export` "
            f"({' '.join(str(reason).split()):.300}); export the model again"
        )

    def _read(self) -> bytes:
        if not self.path.is_file():
            raise TSMError(f"there is no model file {self.path}")
        if self.path.stat().st_size >= MAX_BYTES:
            raise self.damaged("it is over 2 GB")
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise TSMError(f"cannot read {self.path}: {error.strerror}") from None

    def _parse_metadata(self) -> tuple[ModelInfo, Form]:
        texts = {entry.key: entry.value for entry in self._model.metadata_props}
        if METADATA_KEY not in texts:
            raise self.damaged("it lacks tsm's metadata")
        try:
            fields = json.loads(texts[METADATA_KEY])
            if (version := fields["version"]) > VERSION:
                raise TSMError(
                    f"{self.path} has format version {version}; this tsm reads up to {VERSION}. "
                    "Upgrade tsm."
                )
            form = Form(**{key: fields.pop(key) for key in Form.__annotations__ if key in fields})
            # The rest is a model file's metadata, whose version 2 brought this field.
            fields["version"] = 2 if "three_crop_size" in fields["preprocessing"] else 1
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise self.damaged(f"its metadata: {error!r}") from None
        return parse_info(self.path, {METADATA_KEY: json.dumps(fields)}), form

    def _refuse_outside_help(self, message: Any) -> None:
        """ONNX Runtime would open the files that a tensor names, and some ops of its own do too."""
        if isinstance(message, onnx.TensorProto) and message.data_location:
            raise self.damaged("it keeps weights in other files")
        if isinstance(message, onnx.NodeProto) and message.domain:
            raise self.damaged(f"{message.op_type!r} of {message.domain!r} is no standard op")


def _messages(message: Any) -> Iterator[Any]:
    """At any depth, since tensors and nodes also lie in attributes, subgraphs and functions."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        if not isinstance(value := getattr(message, field.name), Message):
            yield from (inner for child in value for inner in _messages(child))
        elif message.HasField(field.name):
            yield from _messages(value)
