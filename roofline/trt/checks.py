"""Whether a recording belongs to this model at this shape."""

from dataclasses import replace

from roofline.errors import RooflineError
from roofline.graph.inputs import Sizes, declared_inputs, shape_tensors
from roofline.graph.model import Model
from roofline.layers.flow import Flow
from roofline.terms import Kind
from roofline.trt.match import Match, match_rows
from roofline.trt.recording import Recording, Row
from roofline.units import dims

_MOST_UNMATCHED, _MOST_MISSING = 0.25, 0.10  # of the time, and of the MACs


def recorded_pins(recording: Recording, model: Model, sizes: Sizes) -> Sizes:
    """The user's sizes, completed from the files. Refuses pins that the files contradict."""
    valued = shape_tensors(model)
    declared = {name: shape for name, shape in declared_inputs(model).items() if name not in valued}
    given = sizes.batch is not None or sizes.dims or not declared.keys().isdisjoint(sizes.shapes)
    recorded = dict(recording.input_shapes or ({} if given else recording.default_shapes))
    if len(recorded) == len(declared) == 1:  # exporters name a lone input as they please
        recorded = dict(zip(declared, recorded.values()))
    parted = {node.inputs[0] for node in model.block.operations if node.op in ("Split", "Slice")}
    shapes = {}
    for name, shape in recorded.items():
        stated = declared.get(name)
        if stated is None or len(stated) != len(shape):
            continue  # a generated kernel reshaped it; if it is another model's, the names will tell
        if name in parted and len(shape) > 2 and isinstance(stated[1], int):  # the files may list only some channels
            shape = (shape[0], stated[1], *shape[2:])
        if any(isinstance(a, int) and a != b for a, b in zip(stated[1:], shape[1:])):
            raise RooflineError(f"The profile is not of {model.name}: its engine takes {name!r} as {dims(shape)}.")
        asked = [sizes.dims.get(str(size), actual) for size, actual in zip(stated, shape)]
        other_batch = sizes.batch is not None and bool(shape) and sizes.batch not in shape[:2]
        if other_batch or shape != tuple(sizes.shapes.get(name, asked)):
            raise RooflineError(
                f"The profile was taken with {name!r} at {dims(shape)}, a batch of {shape[0]}, which is not what the "
                "options say. Leave --batch, --shape and --dim out to use the profile's shapes."
            )
        shapes[name] = shape
    return replace(sizes, shapes={**shapes, **sizes.shapes}, values={**recording.input_values, **sizes.values})


def checked_matches(rows: list[Row], flow: Flow) -> list[Match]:
    matches = match_rows(rows, flow)
    name = flow.workload.graph.name
    weights = [1.0 if match.row.ms is None else match.row.ms for match in matches]
    strange = [match for match in matches if match.kind == Kind.UNMATCHED]
    share = sum(weight for weight, match in zip(weights, matches) if match.kind == Kind.UNMATCHED) / (sum(weights) or 1)
    if share > _MOST_UNMATCHED:
        raise RooflineError(
            f"The profile is not of {name}: {share:.0%} of it is in layers that the model lacks, such as "
            f"{strange[0].row.name[:80]!r}. Give the ONNX file that the engine was built from."
        )
    missing = missing_share(matches, flow)
    if missing > _MOST_MISSING + 2 * share:
        raise RooflineError(
            f"The profile is not of {name}, or is cut short: {missing:.0%} of the model's MACs "
            "are in none of its layers."
        )
    for match in matches:
        _refuse_other_shape(match, flow)
    return matches


def missing_share(matches: list[Match], flow: Flow) -> float:
    found = sum(flow.work[node].macs * flow.workload.trips.get(node, 1) for match in matches for node in match.owned)
    return 1 - found / flow.workload.macs if flow.workload.macs else 0


def _refuse_other_shape(match: Match, flow: Flow) -> None:
    """Models of one family share their names. A convolution's input and filters tell them apart."""
    row, convolutions = match.row, [node for node in match.owned if node.op == "Conv"]
    if len(convolutions) != 1 or "OutMaps" not in row.details or not row.inputs:
        return
    x, filters = convolutions[0].inputs[0].shape, convolutions[0].outputs[0].shape[1:2]
    seen = row.inputs[0].shape
    other_input = min(seen, default=-1) >= 0 and seen[:2] != x[:2]
    if flow.work[convolutions[0]].macs and (other_input or filters != (row.details["OutMaps"],)):
        raise RooflineError(
            f"The profile is not of {flow.workload.graph.name} at this shape: {convolutions[0].name!r} takes {dims(x)} "
            f"to {filters[0]} channels in the model, but {dims(seen)} to {row.details['OutMaps']} in the engine."
        )
