"""One pass over the samples that calibrate, for the extremes of a model's tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.quantization.calibration import HUGE
from roofline.quantization.peaks import Peaks
from roofline.quantization.runtime import Session
from roofline.quantization.samples import Sample
from roofline.rewrite.editable import Editable, name_of
from roofline.rewrite.float_types import FP32

Observers = Mapping[str, Sequence[Callable[[Array], None]]]  # by tensor: what is shown its values on each sample
Reductions = Mapping[str, Sequence[int]]  # by tensor: all its axes but the channels'


@dataclass(frozen=True)
class Survey:
    """By tensor, and then by channel. A tensor whose channels are not told apart has one."""

    lows: dict[str, Array]
    highs: dict[str, Array]
    peaks: dict[str, Peaks]  # of those that were observed

    def ranges(self, divisors: Mapping[str, Array]) -> dict[str, tuple[float, float]]:
        """Once some tensors' channels are divided. A tensor that was always empty has none."""
        ends = {
            name: (float((low / divisors.get(name, 1)).min()), float((self.highs[name] / divisors.get(name, 1)).max()))
            for name, low in self.lows.items()
        }
        return {name: (max(low, -HUGE), min(high, HUGE)) for name, (low, high) in ends.items() if low <= high}


def take_survey(
    model: Editable, samples: Iterable[Sample], watched: Collection[str], reductions: Reductions, observers: Observers
) -> Survey:
    session, extremes = _with_extremes(model, dict.fromkeys([*watched, *observers]), reductions, observers)
    names = [*observers, *(name for pair in extremes.values() for name in pair)]
    survey = Survey({}, {}, {})
    for sample in samples:
        values = dict(zip(names, session.run(sample, names)))
        for name, pair in extremes.items():
            low, high = (values[each].astype(float).ravel() for each in pair)
            survey.lows[name] = np.fmin(survey.lows.get(name, np.inf), low)
            survey.highs[name] = np.fmax(survey.highs.get(name, -np.inf), high)
            if name in observers:
                if name not in survey.peaks:
                    survey.peaks[name] = Peaks(len(low))
                survey.peaks[name].add(np.maximum(np.maximum(-low, high), 0))
        for name, each in observers.items():
            if not np.isfinite(values[name]).all():
                raise RooflineError(f"On a sample from {sample.file}, the FP32 model's {name!r} is NaN or infinite.")
            for observe in each if values[name].size else ():
                observe(values[name])
    return survey


def _with_extremes(
    source: Editable, watched: Collection[str], reductions: Reductions, whole: Collection[str]
) -> tuple[Session, dict[str, list[str]]]:
    """The graph finds the extremes itself, so that large tensors need not stay alive. With the names of each pair."""
    model = source.copy()
    graph = model.graph
    tensors = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    extremes: dict[str, list[str]] = {}
    for name in watched:
        if name not in tensors or tensors[name].type != ir.TensorType(FP32):
            continue
        inputs, axes = [tensors[name]], list(reductions.get(name, ()))
        attributes = {"axes": axes} if axes and model.opset < 18 else {}
        if axes and not attributes:
            inputs.append(model.add_constant(f"{name}/axes", np.array(axes, np.int64)))
        for op in ("ReduceMin", "ReduceMax"):
            extreme = model.new_value(f"{name}/{op}", FP32)
            graph.append(ir.node(op, inputs, {"keepdims": 0, **attributes}, outputs=[extreme], name=extreme.name))
            graph.outputs.append(extreme)
            extremes.setdefault(name, []).append(name_of(extreme))
    graph.outputs.extend([tensors[name] for name in whole if not tensors[name].is_graph_output()])
    return Session(model), extremes
