"""Finds the forecast's constants that best explain some timings.

It is least squares on the logarithm of time. A timing that is far off counts only in proportion, as TensorRT sometimes
picks a poor kernel. Each constant is also pulled towards where it started, so that one which the timings say little
about stays plausible. None has a bound.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array

from roofline.cost.demand import demand_of
from roofline.cost.estimate import estimate_ms
from roofline.cost.traffic import dram_bytes, stored_bytes
from roofline.ir import Array
from roofline.layers.layer import Layer
from roofline.target.constants import Constants
from roofline.target.target import Target

FROM_COUNTERS = ("l2_speedup", "l2_usable", "written_back")
FROM_ERRORS = tuple(field.name for field in fields(Constants) if field.name.endswith(("low", "high")))
OF_HOPPER = ("warp_rate", "multicast", "setup_us")
FROM_TIMES = tuple(field.name for field in fields(Constants) if field.name not in FROM_COUNTERS + FROM_ERRORS)
# What a device gets wrong for the kernels that were timed, it probably gets wrong for the others of their kind.
_KINDS = tuple(
    kind.split()
    for kind in (
        "latency_us ramp_us pipeline_us reducing_us scaling_us lookup_us split_us",
        "step_ns stem_tap_ns patch_tap_ns key_ns sweep_ns",
        "conv conv_fp32 matmul stem grouped attention conv_int8 matmul_int8 matmul_fp8 stem_int8",
        "depthwise depthwise_int8 window vector epilogue requantizing widening softmax masking",
        "loading sm_loading",
        "contracting streaming normalizing pooling resizing copying shuffling reformat reformat_stem",
    )
)
_KIND_FREEDOM = 1.5  # a whole kind moves this many times as far as one constant, at the same cost
_MOST_STEPS = 30
_USUAL_ERROR = 0.1  # past this, an error counts in proportion and not by its square
_NUDGE = 0.02  # of a constant's logarithm, to find its effect


class Timing(NamedTuple):
    """Of one layer, of an opaque region's, or of a whole engine's."""

    target: Target
    layers: Sequence[tuple[Layer, float]]  # each with the bytes that cross DRAM
    ms: float
    weight: float


def with_traffic(layers: Sequence[Layer], target: Target) -> list[tuple[Layer, float]]:
    """`layers` are a whole engine's, in order."""
    return list(zip(layers, dram_bytes(layers, target)))


def with_constants(target: Target, constants: Constants) -> Target:
    return replace(target, hardware=replace(target.hardware, forecast=constants))


def forecasts(timings: Sequence[Timing], constants: Constants) -> Array:
    table = _Table(timings)
    return np.asarray(table.copies @ table.times(constants, range(len(table.layers))))


def fit(timings: Sequence[Timing], start: Constants, names: Collection[str], pull: float) -> Constants:
    """Only `names` move. With a `pull` of 1, to double one costs as much as a timing of weight 1 that is twice off."""
    table, names = _Table(timings), list(names)
    everything = range(len(table.layers))
    readers = table.readers(start)
    origin = np.log([getattr(start, name) for name in names])
    measured = np.log([timing.ms for timing in timings])
    weights = np.array([timing.weight for timing in timings])
    # Each unknown moves the logarithm of one constant, or of all those of a kind.
    together = [[_KIND_FREEDOM * (name in kind) for kind in _KINDS] for name in names]
    moves = np.hstack([np.eye(len(names)), together])
    pulls = np.full(moves.shape[1], pull)

    def constants(logs: Array) -> Constants:
        return replace(start, **dict(zip(names, np.exp(logs).tolist())))

    def residuals(unknowns: Array) -> Array:
        times = table.times(constants(origin + moves @ unknowns), everything)
        return np.concatenate([np.log(table.copies @ times) - measured, unknowns])

    def jacobian(unknowns: Array) -> Array:
        logs = origin + moves @ unknowns
        times = table.times(constants(logs), everything)
        slopes = np.zeros((len(times), len(names)))
        for column, nudged in enumerate(logs + _NUDGE * np.eye(len(names))):
            rows = readers[names[column]]
            slopes[rows, column] = (table.times(constants(nudged), rows) - times[rows]) / _NUDGE
        return np.vstack([table.copies @ slopes @ moves / (table.copies @ times)[:, None], np.eye(len(unknowns))])

    def loss(squares: Array) -> Array:
        """Its value and its first two derivatives. The second is left at 0, which keeps each step safe."""
        root = np.sqrt(1 + squares[: len(timings)] / _USUAL_ERROR**2)
        values = np.concatenate([weights * 2 * _USUAL_ERROR**2 * (root - 1), pulls * squares[len(timings) :]])
        return np.array([values, np.concatenate([weights / root, pulls]), np.zeros_like(values)])

    found = least_squares(residuals, np.zeros(len(pulls)), jacobian, loss=loss, ftol=5e-4, max_nfev=_MOST_STEPS)
    values = np.exp(origin + moves @ found.x)
    return replace(start, **{name: float(f"{value:.3g}") for name, value in zip(names, values)})


class _Table:
    """Like layers once, and how many copies of each every timing holds."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self.targets = list(dict.fromkeys(timing.target for timing in timings))
        self.layers: list[tuple[int, Layer, float, Sequence[float]]] = []
        columns: dict[Hashable, int] = {}
        counts: Counter[tuple[int, int]] = Counter()
        for row, timing in enumerate(timings):
            target = self.targets.index(timing.target)
            for layer, traffic in timing.layers:
                column = columns.setdefault((target, layer.likeness, f"{traffic:.2g}"), len(columns))
                if column == len(self.layers):
                    self.layers.append((target, layer, traffic, stored_bytes(layer)))
                counts[row, column] += 1
        self.copies = csr_array((list(counts.values()), tuple(zip(*counts))), (len(timings), len(columns)))

    def times(self, constants: Constants, indices: Sequence[int]) -> Array:
        targets = [with_constants(target, constants) for target in self.targets]
        chosen = (self.layers[index] for index in indices)
        return np.array([estimate_ms(demand_of(layer, targets[t], dram, sizes)) for t, layer, dram, sizes in chosen])

    def readers(self, constants: Constants) -> dict[str, list[int]]:
        """The layers whose time each constant can change. Most change few, so the fit is several times as fast."""
        read: set[str] = set()

        class Watched(Constants):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        watched = Watched(**asdict(constants))
        found: dict[str, list[int]] = {name: [] for name in FROM_TIMES}
        for index, (target, layer, dram, sizes) in enumerate(self.layers):
            hardware = replace(
                self.targets[target].hardware, forecast=watched, releases={}
            )  # new, so nothing is cached
            read.clear()
            demand_of(layer, replace(self.targets[target], hardware=hardware), dram, sizes)
            for name in read.intersection(found):
                found[name].append(index)
        return found
