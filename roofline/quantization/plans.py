"""The plans that one calibration allows, from the fastest down to none."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from roofline.layers.layer import Layer
from roofline.layers.placement import Placement, combine
from roofline.plan.candidates import candidates
from roofline.plan.cost import Cost, forecast_cost
from roofline.plan.planner import WORTHWHILE, choose_plan, with_pins
from roofline.quantization.calibration import Calibration
from roofline.quantization.scales import unlike_ranges
from roofline.target.target import Target
from roofline.terms import DType, Kind, Precision
from roofline.variants import Variants


@dataclass(frozen=True)
class Plan:
    placement: Placement
    held: frozenset[str] = frozenset()  # the nodes that were kept out of INT8 for accuracy


class Plans:
    def __init__(
        self, variants: Variants, target: Target, calibration: Calibration | None, dtype: DType = DType.INT8
    ) -> None:
        """With no calibration, every tensor is taken to have a scale that suits it."""
        self.flow, self.pins, self.dtype = variants.flow, variants.pins, dtype
        self._arguments = variants, target, calibration, dtype
        self.floats = Placement(dtype, fp32=variants.pins.fp32)
        self.engine = variants.engine(target.tensorrt, DType.FP16, self.floats)
        self.scheme = variants.scheme(Precision(dtype), target)
        self.cost = forecast_cost(target)  # one for all plans, as it remembers the layers that it has priced
        self._choosing, self._least_gain = self.cost, WORTHWHILE
        options = candidates(self.engine, dtype)
        self.options = {kernel.lead.name: option for kernel, option in options.items()}
        members = {kernel.lead.name: {node.name for node in kernel.nodes} for kernel in options}
        self.free = {name for name, nodes in members.items() if nodes.isdisjoint(self.pins.quantized)}
        self.unscaled: set[str] = set()
        self.unlike: set[str] = set()
        if calibration is None:
            return
        limits = calibration.all_limits()
        # A cache from TensorRT may lack a tensor.
        self.unscaled = {k.lead.name for k in options if any(access.tensor.name not in limits for access in k.inputs)}
        extents = {name: max(-low, high) for name, (low, high) in calibration.ranges.items()} or limits
        mixing = unlike_ranges(self.flow, extents)
        self.unlike = {name for name in self.free if not members[name].isdisjoint(mixing)}

    def chosen_by(self, cost: Cost) -> "Plans":
        """For a GPU to judge, so a plan stands whatever its forecast gains."""
        other = Plans(*self._arguments)
        other._choosing, other._least_gain = cost, 0.0
        return other

    @cached_property
    def fastest(self) -> Plan:
        return self.without(())

    @cached_property
    def safest(self) -> Plan:
        """With only what the user pinned to 8 bits."""
        return self.without(self.free - self.pins.fp32)

    @cached_property
    def held_for_ranges(self) -> list[str]:
        """The layers that only their unlike ranges keep out of INT8."""
        return [name for name in self.layers(self._choose(())) if name in self.unlike] if self.unlike else []

    def without(self, layers: Collection[str]) -> Plan:
        held = frozenset({*layers, *self.unlike})
        return Plan(self._choose(held), held)

    def priced(self, prices: Mapping[str, float], held: Collection[str]) -> Placement:
        """The best one if each of these layers took so many more milliseconds when quantized."""

        def of_part(layers: Sequence[Layer]) -> float:
            quantized = (layer for layer in layers if layer.precision == self.dtype and layer.kind == Kind.KERNEL)
            return self._choosing.of_part(layers) + sum(prices.get(layer.name, 0.0) for layer in quantized)

        pins = replace(self.pins, fp16=self.pins.fp16.union(held, self.unlike, self.unscaled))
        return choose_plan(self.engine, self.scheme, Cost(of_part, self.cost.of_model), pins)

    def exactly(self, layers: Collection[str]) -> Placement:
        """These layers whatever they cost, but for the user's pins."""
        pairs = [self.options[name] for name in layers if name in self.options]
        return with_pins(self.engine, combine(self.dtype, pairs), self.pins)

    def _choose(self, held: Collection[str]) -> Placement:
        pins = replace(self.pins, fp16=self.pins.fp16.union(held, self.unscaled))
        best = choose_plan(self.engine, self.scheme, self._choosing, pins)
        pays = pins.quantized or self._floats_ms > self._least_gain * self.forecast_ms(best)
        return best if pays else self.floats

    @cached_property
    def _floats_ms(self) -> float:
        return self.forecast_ms(self.floats)

    def forecast_ms(self, placement: Placement) -> float:
        return self.cost.of_model(self.engine.layers(placement))

    def layers(self, placement: Placement) -> list[str]:
        """Those whose inputs it quantizes."""
        return [name for name, option in self.options.items() if option.activations <= placement.activations]

    def quantized_kernels(self, placement: Placement) -> Mapping[str, Sequence[str]]:
        """The nodes of each, by its name. A Concat that is written in place is no kernel."""
        layers = self.engine.layers(placement)
        quantized = [layer for layer in layers if layer.precision == self.dtype and layer.kind == Kind.KERNEL]
        return {layer.name: [node.name for node in layer.nodes] for layer in quantized}
