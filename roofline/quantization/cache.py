"""The files that keep a calibration: ours, and TensorRT's."""

import re
import struct
from collections.abc import Collection

import msgspec

from roofline.errors import RooflineError
from roofline.files import PathLike, read_text
from roofline.quantization.calibration import CACHE_FORMAT, HUGE, REPAIRED_FORMAT, Calibration
from roofline.target.tensorrt import Release


def read_cache(path: PathLike, model_digest: str, tensors: Collection[str]) -> Calibration:
    """Ours, or TensorRT's, which has only its tensors' names to tell its model by."""
    text = read_text(path, limit_mib=256).strip()
    if text.startswith("TRT-"):
        header, *lines = filter(None, map(str.strip, text.split("\n")))
        limits = {}
        for line in lines:
            match = re.fullmatch(r"(.+): *([0-9a-fA-F]{1,8})", line)
            scale = struct.unpack(">f", bytes.fromhex(match[2].zfill(8)))[0] if match else -1
            if not match or not 0 <= scale < HUGE:
                raise RooflineError(f"{path}: {line[:80]!r} is not a tensor's name and its scale in hexadecimal.")
            limits[match[1]] = scale * 127
        named = [name for name in limits if "(Unnamed Layer*" not in name and not name.startswith("ONNXTRT_")]
        if not named or sum(name in tensors for name in named) < 0.9 * len(named):
            raise RooflineError(f"{path} is another model's calibration cache: it names tensors that this one lacks.")
        return Calibration(model="", method="minmax" if "MinMax" in header else "entropy", limits=limits)
    try:
        calibration = msgspec.json.decode(text, type=Calibration)
    except msgspec.MsgspecError as error:
        raise RooflineError(f"{path} is not a calibration cache: {error}.") from error
    if calibration.format not in (CACHE_FORMAT, REPAIRED_FORMAT):
        raise RooflineError(
            f"{path} has format {calibration.format}; this release reads {CACHE_FORMAT} and {REPAIRED_FORMAT}. "
            "Upgrade roofline, or name a new file."
        )
    if calibration.model != model_digest:
        raise RooflineError(f"{path} is the calibration cache of another model, or of other weights. Name a new file.")
    return calibration


def other_settings(cached: Calibration, method: str | None, percentile: float | None) -> str | None:
    """How a cache differs from what was asked for."""
    if method not in (None, cached.method):
        return f"was calibrated by {cached.method}, not {method}"
    if cached.method == "percentile" and percentile not in (None, cached.percentile):
        if cached.percentile is None:
            return "does not record its percentile"
        return f"was calibrated at the percentile {cached.percentile:g}, not {percentile:g}"
    return None


def to_tensorrt_cache(calibration: Calibration, release: Release) -> str:
    """Each scale as a big-endian FP32 in hexadecimal.

    The header has TensorRT's own version number, whose major part a release checks: 8601 is 8.6.1, and 100300 is 10.3.
    trtexec reads only its own calibrator's caches, so that one is named whichever method gave the scales.
    """
    major, minor = release.version
    version = major * 10_000 + minor * 100 if major >= 10 else major * 1000 + minor * 100 + 1
    scales = {name: max(limit, 1e-8) / 127 for name, limit in calibration.unrepaired().all_limits().items()}
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "\n".join([f"TRT-{version}-EntropyCalibration2", *lines]) + "\n"
