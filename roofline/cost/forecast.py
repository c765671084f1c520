"""What layers will probably take under TensorRT: their traffic, then their demand, then its estimate."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from roofline.cost.demand import demand_of
from roofline.cost.estimate import estimate_ms
from roofline.cost.traffic import Stored, dram_bytes, dram_bytes_alone, stored_bytes
from roofline.layers.layer import Layer
from roofline.result.demand import Demand
from roofline.target.target import Target


class Forecast(NamedTuple):
    """Of one layer."""

    sizes: Stored
    dram_bytes: float  # of one trip
    demand: Demand
    ms: float


def forecast_all(layers: Sequence[Layer], target: Target) -> list[Forecast]:
    """Each layer of a whole model, in order. Like layers with the same traffic share one `Forecast`."""
    first_like: dict[Hashable, int] = {}
    firsts = [first_like.setdefault(layer.likeness, index) for index, layer in enumerate(layers)]
    sizes = {first: stored_bytes(layers[first]) for first in first_like.values()}

    @functools.cache
    def forecast(first: int, traffic: float) -> Forecast:
        return _forecast(layers[first], target, sizes[first], traffic)

    return list(map(forecast, firsts, dram_bytes(layers, target, [sizes[first] for first in firsts])))


def forecast_alone(layer: Layer, target: Target) -> Forecast:
    """A layer whose neighbours are not known."""
    sizes = stored_bytes(layer)
    return _forecast(layer, target, sizes, dram_bytes_alone(layer, target, sizes))


def _forecast(layer: Layer, target: Target, sizes: Stored, traffic: float) -> Forecast:
    demand = demand_of(layer, target, traffic, sizes)
    return Forecast(sizes, traffic, demand, estimate_ms(demand))


def total_ms(layers: Sequence[Layer], target: Target) -> float:
    """Of a whole model."""
    return sum(forecast.ms for forecast in forecast_all(layers, target))


def part_ms(layers: Sequence[Layer], target: Target) -> float:
    """Of some of a model's layers, whose neighbours are not known."""
    return sum(forecast_alone(layer, target).ms for layer in layers)
