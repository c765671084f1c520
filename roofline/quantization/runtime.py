"""Runs a model on the CPU with ONNX Runtime."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.quantization.samples import Sample
from roofline.rewrite.editable import Editable, name_of, operands
from roofline.rewrite.float_types import FP16, FP32, float_inputs
from roofline.rewrite.save import save_model

FP8_NOTE = "ONNX Runtime before 1.32 opens FP8 models only with the session option session.disable_quant_qdq set to 1."


class Optimization(Enum):
    """Each value is one of ONNX Runtime's levels."""

    NONE = "ORT_DISABLE_ALL"  # no node is fused or replaced, so Q/DQ pairs round as the graph says
    BASIC = "ORT_ENABLE_BASIC"  # changes no result
    DEFAULT = "ORT_ENABLE_ALL"  # as users open a model


class Runner(Protocol):
    """A `Session`, or an engine on a GPU."""

    def run(self, sample: Sample) -> list[Array]: ...


class Session:
    def __init__(
        self, model: Editable, optimization: Optimization = Optimization.BASIC, skip: Sequence[str] = ()
    ) -> None:
        """`skip` names passes of the optimizer."""
        try:
            import onnxruntime
        except ImportError as error:
            raise RooflineError(
                'Running samples needs ONNX Runtime. Install roofline with its "quantize" extra.'
            ) from error
        if optimization is Optimization.NONE:
            model = _dividing_in_fp32(model)
        self.outputs = [name_of(value) for value in model.graph.outputs]
        # An export with a fixed batch needs that many copies of a sample.
        firsts = {name_of(value): value.shape[0] for value in model.graph.inputs if value.shape}
        self._batch = {name: size for name, size in firsts.items() if isinstance(size, int) and size > 1}
        # With --io, a converted model takes other floats than the samples hold.
        self._floats = float_inputs(model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # NumPy or another session runs next
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, optimization.value)
        if optimization is Optimization.DEFAULT and not _opens_fp8(onnxruntime.__version__) and _has_fp8(model):
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._folder = tempfile.TemporaryDirectory()  # the runtime maps the weights from it
        save_model(model, path := Path(self._folder.name, "model.onnx"), external=True)
        if optimization is Optimization.DEFAULT:
            _require_no_crash(path)
        try:
            self._session = onnxruntime.InferenceSession(
                str(path), options, ["CPUExecutionProvider"], disabled_optimizers=set(skip)
            )
        except Exception as error:  # its errors share no base class
            raise RooflineError(
                f"ONNX Runtime cannot load the model: {str(error).replace(str(path), 'it')[:400]}"
            ) from error

    def run(self, sample: Sample, names: Sequence[str] | None = None) -> list[Array]:
        feed = {
            name: np.repeat(value, self._batch[name], 0) if name in self._batch and len(value) == 1 else value
            for name, value in sample.feed.items()
        }
        feed |= {name: feed[name].astype(self._floats[name], copy=False) for name in self._floats.keys() & feed}
        try:
            results: list[Array] = self._session.run(list(names or self.outputs), feed)
        except Exception as error:
            raise RooflineError(f"The model does not run on a sample from {sample.file}: {str(error)[:400]}") from error
        return results


def saturating_passes() -> list[str]:
    """With no VNNI, x86 adds pairs of UINT8 x INT8 products in 16 bits. Such a processor is known by a wrong sum."""
    import onnxruntime

    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (uint8[4,64] a, int8[64,16] b) => (int32[4,16] y) '
        "{ y = MatMulInteger(a, b) }"
    )
    session = onnxruntime.InferenceSession(probe.SerializeToString(), None, ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return [] if (sums == 64 * 255 * 127).all() else ["QDQS8ToU8Transformer"]


def _opens_fp8(version: str) -> bool:
    """Older ones take FP8 pairs for integers, and fuse them into operators that refuse them (their issue 22269)."""
    return tuple(map(int, version.split(".")[:2])) >= (1, 32)


def _has_fp8(model: Editable) -> bool:
    return any(value.dtype == ir.DataType.FLOAT8E4M3FN for value in model.values())


def _require_no_crash(path: Path) -> None:
    """Some of ONNX Runtime's passes have crashed on FP16 graphs, which would end this process with no message."""
    code = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"
    status = subprocess.run([sys.executable, "-c", code, path], cwd=path.parent, capture_output=True).returncode
    if status not in (0, 1):  # 1 is an exception, which this process will meet too
        raise RooflineError("ONNX Runtime crashes as it optimizes the model. Try another version of onnxruntime.")


def _dividing_in_fp32(source: Editable) -> Editable:
    """A copy in which QuantizeLinear takes FP32. Given FP16, ONNX Runtime 1.23 truncates where it should round."""
    model = source.copy()
    for node in model.nodes():
        if node.op_type == "QuantizeLinear" and not node.domain:
            for position, value in operands(node):
                if value.dtype == FP16:
                    wide = model.new_value(f"{value.name}/fp32", FP32)
                    node.replace_input_with(position, model.insert_before(node, "Cast", [value], wide, to=FP32))
    return model
