"""The traces and counters in recorded/counted.tar.xz, with their weightless graphs. record_counters.py took them.

TensorRT 8.6 built at optimization level 2, and on the H200 from the H100's timing cache, so that both run the same
kernels. Some traces hold fills, which `measure` leaves out. Five of the H100's (BERT, ViT, VGG, MobileNetV2 in INT8 and
ResNet-50 at batch 1, under 8.6) were traced by a script with the same CUPTI calls, and have no NVTX names.
"""

import atexit
import functools
import json
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from roofline.layers.placement import Placement
from roofline.terms import DType

ARCHIVE = Path(__file__).parent / "recorded/counted.tar.xz"
CHECKS = Path(__file__).parent / "recorded/checks.tar.xz"  # benches/checks.py says what it holds


@dataclass(frozen=True)
class Counted:
    folder: Path  # as `measure` wrote it, less the engine
    model: Path


@functools.cache
def unpacked(archive_path=ARCHIVE):
    """In ARCHIVE, h100/, h200/, llm/ and whisper/ have a folder for each engine, and pages/ ncu's other forms."""
    root = Path(tempfile.mkdtemp(prefix="roofline-counted-"))
    atexit.register(shutil.rmtree, root)
    with tarfile.open(archive_path) as archive:
        archive.extractall(root, filter="data")
    return root


def counted(gpu):
    """By name, as MODEL-PRECISION-bBATCH[-sLENGTH][-rtx]. Only the H100's have counters."""
    return {
        folder.name: Counted(folder, unpacked() / "models" / json.loads((folder / "run.json").read_text())["model"])
        for folder in sorted((unpacked() / gpu).iterdir())
    }


def placement_of(run):
    """As benches/record_suite.py keeps it in a run.json."""
    placed = run["placement"]
    dtype, weights = DType(placed["dtype"]), map(tuple, placed["weights"])
    activations = frozenset(map(tuple, placed["activations"]))
    return Placement(dtype, activations, dict.fromkeys(weights, dtype), frozenset(placed["fp32"]))
