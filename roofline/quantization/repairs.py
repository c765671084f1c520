"""Applies the repairs that a calibration records, and says what they were."""

from collections.abc import Mapping, Sequence

from roofline.errors import RooflineError
from roofline.ir import Graph
from roofline.layers.flow import Flow
from roofline.layers.placement import Edge, Placement
from roofline.quantization.calibration import Calibration, Repairs
from roofline.quantization.scales import shared_limits
from roofline.result.quantized import Repair, RepairName
from roofline.rewrite.channels import Stream, find_streams, rescaled
from roofline.rewrite.editable import Editable
from roofline.rewrite.rounding import with_moved_weights
from roofline.rewrite.shifts import find_shifts, with_shifts
from roofline.units import counted

_PHRASES = {
    RepairName.EQUALIZING: ("channels were equalized in {}", "place"),
    RepairName.SMOOTHING: ("SmoothQuant was applied in {}", "place"),
    RepairName.SHIFTING: ("a shift gave all 256 steps to {}", "Relu"),
    RepairName.ROUNDING: ("rounding errors and their bias were made to cancel in {}", "layer"),
}


def streams_of(model: Editable, graph: Graph) -> dict[str, Stream]:
    return {stream.name: stream for stream in find_streams(model, graph_shapes(graph))}


def graph_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tensor.shape for node in graph.nodes for tensor in (*node.inputs, *node.outputs)}


def with_rescaled_channels(
    model: Editable, graph: Graph, factors: Mapping[str, Sequence[float]], placement: Placement | None = None
) -> Editable:
    """Given a placement, no Mul is added for products that all stay float."""
    if not factors:
        return model
    streams = streams_of(model, graph)
    for name, numbers in factors.items():
        if name not in streams or len(numbers) != streams[name].width or not all(0 < x < 1e9 for x in numbers):
            raise RooflineError(f"The cache's repair of {name!r} does not fit the model. Name a new file.")
    wanted = [name for name in factors if placement is None or _is_wanted(streams[name], placement)]
    return rescaled(model, [(streams[name], factors[name]) for name in wanted])


def repaired(
    model: Editable, flow: Flow, placement: Placement, calibration: Calibration
) -> tuple[Editable, dict[Edge, float]]:
    """Ready for the placement's pairs, with the limit of each. A model with no INT8 keeps its own weights."""
    repairs, limits = calibration.repairs, shared_limits(flow, placement, calibration.all_limits())
    if not placement.quantizes:
        return model, limits
    model = with_rescaled_channels(model, flow.workload.graph, repairs.factors, placement)
    model = with_moved_weights(model, placement, repairs.moves)
    return with_shifts(model, placement, limits) if repairs.shifts else (model, limits)


def applied_repairs(model: Editable, flow: Flow, placement: Placement, repairs: Repairs) -> tuple[Repair, ...]:
    if not placement.quantizes:
        return ()
    streams = streams_of(model, flow.workload.graph) if repairs.factors else {}
    used = [streams[name] for name in repairs.factors if _is_wanted(streams[name], placement)]
    changes = [(stream, repairs.factors[stream.name]) for stream in used]
    shifts = find_shifts(rescaled(model, changes), placement) if repairs.shifts else []
    places = {
        RepairName.EQUALIZING: [stream.name for stream in used if not stream.from_norm and not stream.needs_mul],
        RepairName.SMOOTHING: [stream.name for stream in used if stream.from_norm or stream.needs_mul],
        RepairName.SHIFTING: [shift.tensor for shift in shifts],
        RepairName.ROUNDING: [name for name in repairs.moves if (name, 1) in placement.weights],
    }
    return tuple(Repair(name=name, places=tuple(found)) for name, found in places.items() if found)


def repairs_sentence(repairs: Sequence[Repair], losses: tuple[float, float] | None) -> str:
    done = []
    for repair in repairs:
        phrase, noun = _PHRASES[repair.name]
        done.append(phrase.format(counted(len(repair.places), noun)))
    sentence = f"Its weights were repaired, with no kernel added: {'; '.join(done)}."
    if losses is None:
        return sentence
    before, after = (f"{loss:.2%}" for loss in losses)
    if before == after or losses[1] > losses[0]:
        return sentence
    return f"{sentence} That cut the fastest plan's loss from {before} to {after}, on samples that pick it."


def _is_wanted(stream: Stream, placement: Placement) -> bool:
    return not stream.needs_mul or any((product.node, 1) in placement.weights for product in stream.products)
