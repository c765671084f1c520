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
    from roofline.decoder.llm import llm as llm
    from roofline.errors import RooflineError as RooflineError
    from roofline.fitting.calibration import calibrate_from as calibrate_from
    from roofline.fitting.export import export_suite as export_suite
    from roofline.graph.ranges import ShapeRange as ShapeRange
    from roofline.ir import Form as Form
    from roofline.live.calibrate import calibrate as calibrate
    from roofline.live.measure import measure as measure
    from roofline.live.probe import probe as probe
    from roofline.ops.registry import register as register
    from roofline.opspec import ContradictionError as ContradictionError
    from roofline.opspec import Product as Product
    from roofline.opspec import Trait as Trait
    from roofline.opspec import Use as Use
    from roofline.opspec import Work as Work
    from roofline.quantization.quantize import quantize as quantize
    from roofline.report.output import write_report as write_report
    from roofline.result.analysis import Result as Result
    from roofline.result.analysis import load as load
    from roofline.studies.diff import diff as diff
    from roofline.studies.size import size as size
    from roofline.studies.sweep import sweep as sweep
    from roofline.target.hardware import load_hardware as load_hardware
    from roofline.terms import Family as Family

# Loaded on first use, so that each command pays only for its own imports.
_HOMES = {
    "analyze": "analysis.analyze", "measure": "live.measure", "probe": "live.probe",
    "calibrate": "live.calibrate", "calibrate_from": "fitting.calibration", "export_suite": "fitting.export",
    "quantize": "quantization.quantize", "llm": "decoder.llm",
    "sweep": "studies.sweep", "size": "studies.size", "diff": "studies.diff", "write_report": "report.output",
    "load": "result.analysis", "Result": "result.analysis",
    "load_hardware": "target.hardware", "ShapeRange": "graph.ranges",
    "register": "ops.registry", "Work": "opspec", "Product": "opspec", "Trait": "opspec", "Use": "opspec",
    "ContradictionError": "opspec", "Form": "ir", "Family": "terms", "RooflineError": "errors",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'roofline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"roofline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
