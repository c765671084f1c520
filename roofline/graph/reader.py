"""Opens an ONNX file without its weights, or says what the file is instead."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from roofline.errors import RooflineError
from roofline.files import note_read
from roofline.graph.wire import strip_weights

_EXPORT = "Export the model to ONNX first."
_OTHER_FORMATS = (  # offset, signature, what it is
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model. Run `git lfs pull`."),
    (0, b"PK\x03\x04", "a zip archive, as a PyTorch checkpoint is. Export it with torch.onnx.export, or unzip it."),
    (0, b"\x80\x02", "a pickle, as an old PyTorch checkpoint is. Export it with torch.onnx.export."),
    (0, b"ptrt", "a TensorRT plan. Give the ONNX model that it was built from."),
    (0, b"ftrt", "a TensorRT plan. Give the ONNX model that it was built from."),
    (0, b"\xfd7zXZ", "compressed with xz. Unpack it first."),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first."),
    (0, b"\x89HDF", f"an HDF5 file, as a Keras model is. {_EXPORT}"),
    (0, b"GGUF", f"a GGUF file. {_EXPORT}"),
    (4, b"TFL3", f"a TensorFlow Lite model. {_EXPORT}"),
    (4, b"ORTM", "in ONNX Runtime's own format. Give the ONNX model that it came from."),
    (6, b'\x00\x00{"', f"a safetensors file, which has weights but no graph. {_EXPORT}"),
    (0, b"<!DOCTYPE", "a web page, not the model. Download the raw file."),
)


def read_proto(path: Path) -> onnx.ModelProto:
    """The model, with no data in its large tensors."""
    note_read(path)
    try:
        with path.open("rb") as file:
            _refuse_other_formats(path, file.read(32))
            return onnx.ModelProto.FromString(strip_weights(file))
    except OSError as error:
        raise RooflineError(f"Cannot read {path}: {error.strerror}.") from error
    except EOFError as error:
        raise RooflineError(f"{path} is truncated, or is not an ONNX model. Copy or export it again.") from error
    except (ValueError, DecodeError) as error:
        raise RooflineError(f"{path} is not an ONNX model, or is damaged.") from error


def _refuse_other_formats(path: Path, head: bytes) -> None:
    if not head:
        raise RooflineError(f"{path} is empty.")
    for offset, signature, what in _OTHER_FORMATS:
        if head.startswith(signature, offset):
            raise RooflineError(f"{path} is {what}")


def external_file(tensor: onnx.TensorProto, folder: Path) -> Path:
    """Where a tensor's external data is. A model may not reach outside its own folder."""
    location = _external_entries(tensor).get("location", "")
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise RooflineError(f"The data of {tensor.name!r} is at {location!r}, outside the model's folder. Move it in.")
    return folder / location


def _external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: text_of(entry.value) for entry in tensor.external_data[:]}


def text_of(name: str | bytes) -> str:
    """Protobuf hands back bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


class ExternalData:
    """The files that a model's tensors point to. Weightless models are welcome, so any of them may be absent."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[str, Path | None] = {}  # by location; None where there is nothing to read

    def read(self, tensor: onnx.TensorProto, length: int) -> bytes:
        """The first `length` bytes of a tensor, or as many as there are. Its file counts as an input either way."""
        entries = _external_entries(tensor)
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._find(tensor, location)
        path = self._files[location]
        if path is None or not length:
            return b""
        try:
            with path.open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                return file.read(length)
        except (OSError, ValueError):
            return b""

    def _find(self, tensor: onnx.TensorProto, location: str) -> Path | None:
        if self._folder is None or not location or "\0" in location:
            return None
        note_read(self._folder / location)
        try:
            path = external_file(tensor, self._folder)
            return path if path.is_file() else None
        except (OSError, RooflineError):
            return None
