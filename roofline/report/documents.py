"""Every result but an analysis is shown as a `Document`."""

from roofline.errors import RooflineError
from roofline.report import diff, hardware, llm, quantized, sizing, sweep
from roofline.report.document import Document
from roofline.result.analysis import HardwareSummary, Result
from roofline.result.llm import Llm
from roofline.result.quantized import Quantized
from roofline.result.studies import Diff, Sizing, Sweep

Reportable = Result | Sweep | Sizing | Diff | Llm | Quantized | HardwareSummary | Document


def document_of(result: Reportable) -> Document:
    match result:
        case Document():
            return result
        case HardwareSummary():
            return hardware.device_sheet(result)
        case Sweep():
            return sweep.sweep_document(result)
        case Sizing():
            return sizing.sizing_document(result)
        case Diff():
            return diff.diff_document(result)
        case Llm():
            return llm.llm_document(result)
        case Quantized():
            return quantized.quantized_document(result)
    raise RooflineError("An analysis has no Markdown form. Compare two with `roofline diff`.")
