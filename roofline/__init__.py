"""What limits an ONNX model on an NVIDIA GPU, and where INT8 or FP16 pays.

>>> import roofline
>>> result = roofline.analyze("examples/resnet50.onnx", "a100", batch=32)
>>> result.advice.precision
'int8'
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from roofline.analysis.analyze import analyze as analyze
    from roofline.errors import RooflineError as RooflineError
    from roofline.graph.ranges import ShapeRange as ShapeRange
    from roofline.live.measure import measure as measure
    from roofline.live.probe import probe as probe
    from roofline.planning.diff import diff as diff
    from roofline.planning.size import size as size
    from roofline.planning.sweep import sweep as sweep
    from roofline.quantization.quantize import quantize as quantize
    from roofline.report.output import write_report as write_report
    from roofline.result import Result as Result
    from roofline.result import load as load
    from roofline.roof.hardware import load_hardware as load_hardware
    from roofline.work.rules import Work as Work
    from roofline.work.rules import register as register

# Loaded on first use, so that each command pays only for its own imports.
_HOMES = {
    "analyze": "analysis.analyze", "measure": "live.measure", "probe": "live.probe",
    "quantize": "quantization.quantize",
    "sweep": "planning.sweep", "size": "planning.size", "diff": "planning.diff", "write_report": "report.output",
    "load": "result", "Result": "result", "load_hardware": "roof.hardware", "ShapeRange": "graph.ranges",
    "register": "work.rules", "Work": "work.rules", "RooflineError": "errors",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'roofline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"roofline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
