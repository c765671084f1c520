"""Reads the files of one trtexec run, each known by its content, and joins them."""

import csv
import json
import math
import re
import statistics
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec

from roofline.errors import RooflineError
from roofline.files import PathLike, note_read, read_text
from roofline.ir import Shape
from roofline.result.analysis import RangeTiming
from roofline.terms import Precision
from roofline.trt.log import parse_log
from roofline.trt.ncu import is_ncu, parse_ncu
from roofline.trt.recording import Recording, Row, describe_row
from roofline.trt.trace import from_kernels_json, is_nsys, parse_nsys

FOLDER_FORMAT = 1
FOLDER_FILES = ("profile.json", "layers.json", "run.json", "kernels.json", "ncu.csv")
_LIMIT_MIB = 256
# trtexec writes a layer's name into its profile without escaping it.
_RAW_NAME = re.compile(r'("name" : )"(.*)"(?=, "timeMs")')
_OTHER_SEPARATOR = re.compile(r'^"?(ID|Start ?\(\w+\))"?[;\t]"?(Process ID|Duration)', re.MULTILINE)


def read_recording(*paths: PathLike | None) -> Recording:
    """Any of a profile, a layer file, a log, --exportTimes' file, a trace, counters, or `measure`'s folder."""
    files = [file for path in paths if path is not None for file in _expand(Path(path))]
    recording, kernels_asked_for = Recording(), False
    for path in reversed(files):  # where two files hold the same thing, the first named wins
        found = _read(path)
        if found.traced or found.counted:
            kernels_asked_for |= any(path == Path(named) for named in paths if named is not None)
        _refuse_other_build(found.timed, recording.timed, files, lenient=True)
        _refuse_other_build(found.described, recording.described, files, lenient=True)
        shapes = dict(found.input_shapes)
        for name, shape in found.input_shapes.items():
            other = recording.input_shapes.get(name, shape)
            if found.described and _is_part(shape, other):
                shapes[name] = other
            elif other != shape and not (recording.described and _is_part(other, shape)):
                raise RooflineError(f"{_listed(files)} are from different runs: they differ on the shape of {name!r}.")
        found = replace(found, input_shapes=shapes)
        given = {item.name: value for item in fields(found) if (value := getattr(found, item.name))}
        given["omits_idle_rows"] = found.omits_idle_rows if found.timed else recording.omits_idle_rows
        recording = replace(recording, **given)
    _refuse_other_build(recording.timed, recording.described, files, lenient=recording.omits_idle_rows)
    return replace(recording, kernels_asked_for=kernels_asked_for)


def _is_part(part: Shape, whole: Shape) -> bool:
    """A layer file lists some of an input's channels under the input's name, where a layer reads them in place."""
    return len(part) == len(whole) > 2 and part[1] < whole[1] and (part[0], *part[2:]) == (whole[0], *whole[2:])


def joined_rows(recording: Recording) -> list[Row]:
    """Each layer with its time, joined by position, as names can repeat."""
    if not recording.timed or not recording.described:
        return list(recording.timed or recording.described)
    timed = list(reversed(recording.timed))
    rows = []
    for row in recording.described:
        time = timed.pop() if timed and _same(timed[-1], row) else Row(row.name, 0.0)
        rows.append(replace(row, ms=time.ms, spread_ms=time.spread_ms))
    return rows


def _same(a: Row, b: Row) -> bool:
    return a.name.split() == b.name.split()


def _refuse_other_build(a: tuple[Row, ...], b: tuple[Row, ...], files: list[Path], *, lenient: bool) -> None:
    if not a or not b:
        return
    short, long = sorted((a, b), key=len)
    remaining = iter(long)
    odd = next((row for row in short if not any(_same(row, other) for other in remaining)), None)
    if odd or (len(a) != len(b) and not lenient):
        detail = f"only one has the layer {odd.name[:80]!r} there" if odd else f"they have {len(a)} and {len(b)} layers"
        raise RooflineError(f"{_listed(files)} are from different builds: {detail}. Export them in one trtexec run.")


def _listed(files: Iterable[Path]) -> str:
    return " and ".join(map(str, files))


def _expand(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    note_read(*(path / name for name in (*FOLDER_FILES, "model.engine")))
    files = [path / name for name in FOLDER_FILES if (path / name).exists()]
    if not files:
        raise RooflineError(f"The folder {path} has no profile.json. Name the files themselves.")
    return files


def _read(path: Path) -> Recording:
    text = read_text(path, limit_mib=_LIMIT_MIB).replace("\xa0", " ")  # as pasted from a web page
    if not text.strip():
        raise RooflineError(f"{path} is empty.")
    try:
        found = _parse(text)
    except json.JSONDecodeError as error:
        raise RooflineError(f"{path} is cut short or is not valid JSON: {error}.") from error
    except (KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise RooflineError(
            f"{path} is not a profile, a layer file or a trace as NVIDIA's tools write them."
        ) from error
    except (ValueError, OverflowError, csv.Error) as error:
        raise RooflineError(f"Cannot use {path}: {error}.") from error
    if not (found.timed or found.described or found.latency_ms or found.traced or found.counted):
        if "&&&& FAILED" in text:
            raise RooflineError(f"{path} is the log of a trtexec run that failed. See its lines marked [E].")
        raise RooflineError(f"{path} has no layer times: it is neither plain JSON from trtexec nor one of its logs.")
    for time in (found.latency_ms, *(row.ms for row in found.timed), *(launch.ms for launch in found.traced)):
        if time is not None and not (math.isfinite(time) and time >= 0):
            raise RooflineError(f"{path} has a time of {time} ms. Profile the engine again.")
    return found


def _parse(text: str) -> Recording:
    if re.match(r'\s*(\{\s*"|\[\s*[{\]])', text):
        return _from_json(text)
    if _OTHER_SEPARATOR.search(text[:20_000]):
        raise ValueError("its columns are separated by semicolons or tabs. Give the CSV as it was written, with commas")
    if is_ncu(text):
        counted = parse_ncu(text)
        return Recording(counted=counted.launches, caches=counted.caches, device=counted.device)
    if is_nsys(text):
        traced = parse_nsys(text)
        return Recording(traced=traced.launches, device=traced.device)
    return parse_log(text)


def _from_json(text: str) -> Recording:
    try:
        data = json.loads(text, strict=False, parse_constant=_refuse_constant)  # 8.6 writes raw control characters
    except json.JSONDecodeError:
        escaped = _RAW_NAME.sub(lambda match: match[1] + json.dumps(match[2]), text)
        data = json.loads(
            re.sub(r'("percentage" : )-?nan', r"\g<1>0", escaped), strict=False, parse_constant=_refuse_constant
        )
    if isinstance(data, list):
        if data and "computeMs" in data[0]:
            return Recording(latency_ms=statistics.median(item["computeMs"] for item in data))
        return Recording(timed=tuple(_timed_row(item) for item in data if "count" not in item))
    if "Layers" in data:
        return _from_inspector(data)
    if "kernels" in data:
        return Recording(traced=from_kernels_json(data))
    if "performance_summary" in data:  # TREx's digest of a log: min, max, mean, median
        device = data.get("device_information", {}).get("Selected Device", "")
        return Recording(latency_ms=float(data["performance_summary"]["GPU Compute Time"][3]), device=device)
    if data.get("format", FOLDER_FORMAT) != FOLDER_FORMAT:
        raise ValueError(f"it has format {data['format']!r}, and this release reads {FOLDER_FORMAT}. Upgrade roofline")
    return Recording(
        latency_ms=float(data.get("latency_cuda_graph_ms") or data["latency_ms"]),
        input_shapes={name: tuple(map(int, shape)) for name, shape in data["input_shapes"].items()},
        input_values={name: tuple(values) for name, values in data.get("input_values", {}).items()},
        range_timings=msgspec.convert(data.get("range_timings", ()), tuple[RangeTiming, ...]),
        precision=Precision(data["precision"]),
        tensorrt=str(data.get("tensorrt", "")),
        pin=data.get("pin", {}),
        device=str(data["gpu"]),
        notes=tuple(data.get("notes", ())),
    )


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name} in place of a number")


def _timed_row(item: dict[str, Any]) -> Row:
    ms = item["medianMs"] if "medianMs" in item else item["averageMs"]
    spread = item.get("spreadMs")
    return Row(str(item["name"]), float(ms), None if spread is None else float(spread))


def _from_inspector(data: dict[str, Any]) -> Recording:
    rows = tuple(Row(layer) if isinstance(layer, str) else describe_row(layer) for layer in data["Layers"])
    shapes: dict[str, Shape] = {}
    defaults: dict[str, Shape] = {}
    written = {tensor.name for row in rows for tensor in row.outputs}
    bindings = set(data.get("Bindings", ())) - written
    for row in reversed(rows):
        generated = "_myl" in row.name  # such a kernel may list an input in a shape of its own
        for read in row.inputs:
            if read.name in bindings and not (generated and read.name in shapes):
                shapes[read.name] = read.shape
    for tensor in data.get("I/O Tensors", ()):
        if tensor["IOMode"] == "Input" and not tensor.get("IsShapeInferenceIO"):
            profile = (tensor.get("ProfileInfo") or [{}])[0]
            shapes[tensor["Name"]] = tuple(map(int, tensor["Dimensions"]))
            defaults[tensor["Name"]] = tuple(map(int, profile.get("OptShape", tensor["Dimensions"])))
    static = {name: shape for name, shape in shapes.items() if min(shape, default=0) >= 0}
    defaults = {name: shape for name, shape in defaults.items() if min(shape, default=0) >= 0}
    return Recording(described=rows, input_shapes=static, default_shapes=defaults)
