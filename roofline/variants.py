"""One model at one shape, in each precision that can be asked for."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from roofline.cost.forecast import Forecast, forecast_all
from roofline.held import Held
from roofline.ir import Node
from roofline.layers.engine import Engine
from roofline.layers.flow import Flow
from roofline.layers.fusion.attention import multiplies_activations
from roofline.layers.fusion.fuse import fuse
from roofline.layers.kernel import CONTRACTIONS, Kernel
from roofline.layers.layer import Layer
from roofline.layers.placement import Placement, computed_as, existing_placement
from roofline.opspec import Trait
from roofline.plan.cost import forecast_cost
from roofline.plan.hazards import Hazard, fp16_hazards
from roofline.plan.interface import Interface, interface_for
from roofline.plan.pins import Pins, match_pins
from roofline.plan.planner import WORTHWHILE, choose_plan, with_pins
from roofline.scheme import Placer, Scheme
from roofline.target.target import Target
from roofline.target.tensorrt import DEFAULT_RELEASE, Release
from roofline.terms import BITS, FLOATS, DType, Family, Precision
from roofline.work.count import Workload


@dataclass(frozen=True)
class Variant:
    precision: Precision
    scheme: Scheme
    engine: Engine
    placement: Placement
    _forecasts: dict[Target, list[Forecast]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def planned(self) -> bool:
        return self.scheme.placer is Placer.PLAN

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return self.engine.layers(self.placement)

    def forecasts(self, target: Target) -> list[Forecast]:
        if target not in self._forecasts:
            self._forecasts[target] = forecast_all(self.layers, target)
        return self._forecasts[target]

    def forecast_ms(self, target: Target) -> float:
        return sum(forecast.ms for forecast in self.forecasts(target))


class Variants:
    def __init__(
        self, workload: Workload, pin: Mapping[str, str] | Pins | None = None, io: Mapping[str, DType] | None = None
    ) -> None:
        self.flow, self.io = Flow(workload, io), io
        self.existing = existing_placement(self.flow)
        asked = pin if isinstance(pin, Pins) else match_pins(self.flow, pin or {})
        self.pins = asked.holding(workload.graph.held, self.flow)
        self._kernels: dict[tuple[object, ...], list[Kernel]] = {}
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._variants: dict[tuple[Precision, Scheme, Target | Release], Variant] = {}

    @functools.cached_property
    def own_floats(self) -> set[DType]:
        """The float types that the graph multiplies in."""
        nodes = [node for node in self.flow.nodes if node not in self._between_pairs]
        nodes = [node for node in nodes if self.flow.family(node) in CONTRACTIONS] or nodes
        return {t.dtype for node in nodes for t in node.outputs} & {DType.FP32, DType.FP16, DType.BF16}

    @functools.cached_property
    def _between_pairs(self) -> set[Node]:
        """The nodes of kernels that read and write only quantized values, whose float type says nothing."""
        if not self.existing.activations:
            return set()
        engine = self.engine(DEFAULT_RELEASE, DType.FP16, self.existing)
        wanted = engine.wanted(engine.propagated(self.existing))
        return {
            node
            for kernel in engine.kernels
            if all(want.quantized for access in (*kernel.inputs, *kernel.outputs) for want in wanted[access.tensor])
            for node in kernel.nodes
        }

    @functools.cached_property
    def own_quantized(self) -> DType | None:
        """The type that the graph is quantized to: that of its activations, or else of most of its weights."""
        if self.existing.activations:
            return self.existing.dtype
        weights = Counter(map(computed_as, self.existing.weights.values()))
        packed = [node for node in self.flow.nodes if node.has(Trait.PACKED)]
        weights.update(DType.INT8 if node.attrs.get("bits") == 8 else DType.INT4 for node in packed)
        return weights.most_common(1)[0][0] if weights else None

    def interface(self, io: DType) -> Interface:
        """What `quantize --io` would change, as far as that is known with no samples."""
        hazards = {node.name for nodes in fp16_hazards(self.flow).values() for node in nodes}
        return interface_for(self.flow, io, self.pins.holding(Held(fp32=tuple(hazards)), self.flow).fp32)

    def runs_as_it_is(self, target: Target) -> bool:
        activations = {self.existing.dtype_of(edge) for edge in self.existing.activations}
        return all(map(target.hardware.supports, self.own_floats | activations))

    def default_precisions(self, target: Target) -> list[Precision]:
        listed = [Precision.FP32, Precision.FP16, Precision.INT8]
        if self.own_quantized in (DType.FP8, DType.INT4):
            listed.append(Precision(self.own_quantized))
        listed = [precision for precision in listed if target.hardware.supports(precision)]
        reduced = self.own_quantized or self.own_floats - {DType.FP32}
        return [*listed, Precision.AS_IS] if reduced and self.runs_as_it_is(target) else listed

    def scheme(self, precision: Precision, target: Target) -> Scheme:
        if precision == Precision.AS_IS:
            return self._own_scheme(None)
        target.hardware.require(precision)
        dtype = DType(precision)
        if dtype in FLOATS:
            return Scheme(dtype)
        if dtype == self.own_quantized:  # with no flag to allow FP16, the floats around the pairs stay as they are
            return self._own_scheme(target.floats if target.tensorrt.weak_typing else None)
        return _planned_scheme(dtype, target)

    def _own_scheme(self, floats: DType | None) -> Scheme:
        activations = self.existing.dtype if self.existing.activations else None
        return Scheme(floats, activations, self.own_quantized, Placer.GRAPH if self.own_quantized else None)

    def get(self, precision: Precision, target: Target) -> Variant:
        return self._variant(precision, self.scheme(precision, target), target)

    def planned(self, precision: Precision, target: Target) -> Variant:
        """With our own placement, whatever Q/DQ nodes the graph has."""
        return self._variant(precision, _planned_scheme(DType(precision), target), target)

    def _variant(self, precision: Precision, scheme: Scheme, target: Target) -> Variant:
        # Only a plan depends on the device.
        key = (precision, scheme, target if scheme.placer is Placer.PLAN else target.tensorrt)
        if key not in self._variants:
            variant = Variant(precision, scheme, *self._placed(scheme, target))
            if variant.planned and scheme.activations and not self.pays(variant, target, least_gain=1.0):
                variant = replace(variant, placement=Placement(scheme.activations, fp32=self.pins.fp32))
            self._variants[key] = variant
        return self._variants[key]

    def pays(self, plan: Variant, target: Target, least_gain: float = WORTHWHILE) -> bool:
        """Whether a plan beats the floats by this much. What the user pins is kept whatever it costs.

        A run keeps any gain: were it to fall back at 5%, its forecast would drop where a larger batch passes that.
        """
        if not plan.placement.quantizes:
            return False
        floats = self.get(Precision(target.floats), target)
        return bool(self.pins.quantized) or floats.forecast_ms(target) > least_gain * plan.forecast_ms(target)

    def _placed(self, scheme: Scheme, target: Target) -> tuple[Engine, Placement]:
        if scheme.placer is Placer.GRAPH and self.pins == Pins():
            return self.engine(target.tensorrt, scheme.floats, self.existing), self.existing
        floats = Placement(fp32=self.pins.fp32 if scheme.floats != DType.FP32 else frozenset())
        engine = self.engine(target.tensorrt, scheme.floats, floats)
        if scheme.placer is Placer.PLAN:
            for dtype in self.pins.quantized_types():
                target.hardware.require(dtype)
            return engine, choose_plan(engine, scheme, forecast_cost(target), self.pins)
        if scheme.placer is Placer.GRAPH:
            placement = with_pins(engine, self.existing, self.pins)
            return self.engine(target.tensorrt, scheme.floats, placement), placement
        return engine, floats

    def engine(self, tensorrt: Release, floats: DType | None, placement: Placement) -> Engine:
        below_fp32 = floats != DType.FP32 if floats else bool(self.own_floats - {DType.FP32})
        attention = below_fp32 and self._may_attend
        key = (attention, tensorrt.fusion, placement.activations, placement.fp32)
        if key not in self._kernels:
            self._kernels[key] = fuse(self.flow, placement, tensorrt.fusion, attention=attention)
        if (key, floats, tensorrt) not in self._engines:
            self._engines[key, floats, tensorrt] = Engine(self.flow, self._kernels[key], floats, tensorrt)
        return self._engines[key, floats, tensorrt]

    @functools.cached_property
    def _may_attend(self) -> bool:
        """If not, FP32 has the same kernels as the narrower types, and they are fused once."""
        flow = self.flow
        has_softmax = any(flow.family(node) == Family.SOFTMAX for node in flow.nodes)
        return has_softmax and any(multiplies_activations(flow, node) for node in flow.nodes)


def guarded(
    variants: Variants, guards: Mapping[Hazard, list[Node]] | None = None, moved_back: Iterable[str] = ()
) -> Variants:
    """As it is built and shipped: with the nodes that FP16 would break held in FP32, unless the user pins them.

    With no `guards` from samples, they are those that the graph's structure shows.
    """
    guards = fp16_hazards(variants.flow) if guards is None else guards
    held = Held(fp16=tuple(moved_back), fp32=tuple(node.name for nodes in guards.values() for node in nodes))
    return Variants(variants.flow.workload, variants.pins.holding(held, variants.flow), variants.io)


def _planned_scheme(dtype: DType, target: Target) -> Scheme:
    """Four bits are for weights only."""
    return Scheme(target.floats, dtype if BITS[dtype] == 8 else None, dtype, Placer.PLAN)
