"""What an engine's recording says of the time of each of its layers, in the form that the fit takes."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from roofline.fitting.fit import Timing, with_traffic
from roofline.layers.flow import Flow
from roofline.layers.layer import Layer
from roofline.target.target import Target
from roofline.terms import Kind
from roofline.trt.attribution import with_launches
from roofline.trt.checks import checked_matches
from roofline.trt.files import joined_rows
from roofline.trt.overhead import without_overhead
from roofline.trt.recording import Recording, Row
from roofline.trt.run import layers_of_rows, opened_regions


class TimedRow(NamedTuple):
    row: Row
    layers: Sequence[Layer]  # several for an opaque region
    ms: float


def timed_rows(flow: Flow, predicted: list[Layer], recording: Recording, target: Target) -> list[TimedRow]:
    """TensorRT's true layers, in order: if traced, with the gaps before them, and else less the profiler's cost."""
    rows = with_launches(joined_rows(recording), recording)
    matches = opened_regions(checked_matches(rows, flow), flow, predicted, target)
    rows = [match.row for match in matches]
    if recording.traced:
        times = [(row.ms or 0) + sum(launch.gap_ms for launch in row.launches) for row in rows]
    else:
        raw, regions = [row.ms or 0.0 for row in rows], [match.kind == Kind.REGION for match in matches]
        times = without_overhead(raw, [row.kernels for row in rows], regions, recording.latency_ms or sum(raw))
    return list(map(TimedRow, rows, layers_of_rows(matches, flow, predicted, target.floats), times))


def layer_timings(timed: Sequence[tuple[Sequence[Layer], float]], target: Target, weight: float = 1.0) -> list[Timing]:
    """Of one engine's rows. Each counts by its share of the engine's time, and all together have this `weight`."""
    traffic = iter(with_traffic([layer for layers, _ in timed for layer in layers], target))
    total_ms = sum(ms for _, ms in timed)
    timings = []
    for layers, ms in timed:
        own = list(islice(traffic, len(layers)))
        if ms > 0 and layers and all(layer.bytes and layer.kind != Kind.UNMATCHED for layer in layers):
            timings.append(Timing(target, own, ms, weight * ms / total_ms))
    return timings
