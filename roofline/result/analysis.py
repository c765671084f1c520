"""The `Result`: all that an analysis found."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from roofline.errors import RooflineError
from roofline.files import PathLike
from roofline.grouping import grouped
from roofline.paths import path_of
from roofline.result.counters import Counters
from roofline.result.demand import Demand
from roofline.result.saved import SCHEMA, Answer, load_as
from roofline.terms import Bound, DType, Family, Kind, Limit, Precision, Role, Source

_OFF_TENSOR_CORES = re.compile(r"ffma|hfma|idp4a|simt|scudnn|sgemm|icudnn_int8x4")
_SAME_ACTION = {"rejected": "qdq", "batch": "tiles"}  # by topic: quantize anew, and take a larger batch


# This and LayerResult are not frozen, as that makes each four times as slow to build. Treat them as if they were.
@dataclass(unsafe_hash=True, slots=True)
class Operand:
    """A tensor on a layer's boundary. `bytes` is the part that the layer touches."""

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: DType
    bytes: int


@dataclass(unsafe_hash=True, slots=True, kw_only=True)
class LayerResult:
    name: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]  # the operator of each node
    kind: Kind
    family: str  # conv, depthwise, matmul, attention, norm, pointwise, reformat...
    precision: DType
    macs: int
    flops: int
    matrix_flops: int  # the part of `flops` under the tensor-core ceiling; the rest runs on CUDA cores
    bytes: int
    intensity: float  # FLOPs per byte
    bound: Bound | None  # None where its work or its types are not known
    limit: Limit | None = None
    dram_bytes: int | None = None  # what crosses DRAM: forecast, or counted where there are `counters`
    l2_bytes: int | None = None  # likewise, what passes through L2
    counters: Counters | None = None
    demand: Demand | None = None  # by the forecast, or for DRAM by the counters
    peak_tflops: float = 0.0  # the ceiling that sets `compute_ms`; 0 for a region, which mixes several
    compute_ms: float  # work / peak
    memory_ms: float  # bytes / bandwidth
    roofline_ms: float  # the larger of the two
    forecast_ms: float | None = None
    measured_ms: float | None = None  # traced, or else profiled, less the profiler's cost where the latency is known
    profiled_ms: float | None = None  # as the profiler gave it
    spread_ms: float | None = None  # interquartile range over the profiled runs
    roof_share: float | None = None  # roofline_ms / measured_ms
    achieved_tflops: float | None = None  # flops / measured_ms
    achieved_gbs: float | None = None  # bytes / measured_ms
    kernels: tuple[str, ...] = ()  # the names of the traced kernels whose times make `measured_ms`
    match_estimated: bool = False  # its kernels are known only by their place and kind, so they may be a neighbour's
    operands: tuple[Operand, ...] = ()
    arithmetic: str = ""  # how `macs` comes about
    reason: str = ""  # why a reformat or copy exists, or why a row is opaque or unmatched
    tactic: str = ""
    parts: "tuple[LayerResult, ...]" = ()  # an opaque region's predicted kernels, each with its `estimated_ms`
    estimated_ms: float | None = None  # a part's share of its region's measured time, by forecast

    @property
    def ms(self) -> float:
        """The best known time: measured, or else forecast."""
        if self.measured_ms is not None:
            return self.measured_ms
        return self.estimated_ms if self.estimated_ms is not None else self.forecast_ms or 0.0

    @property
    def measured(self) -> bool:
        """Whether `ms` is."""
        return self.measured_ms is not None

    @property
    def lead(self) -> str:
        """The node that says most about it, as TensorRT's own names are long or opaque."""
        if self.kind != Kind.KERNEL or self.name in self.nodes or not self.nodes:
            return self.name
        products = (node for node, op in zip(self.nodes, self.ops) if op in ("Conv", "ConvTranspose", "MatMul", "Gemm"))
        return next(products, self.nodes[0])

    @property
    def off_tensor_cores(self) -> bool:
        """Whether its tactic's name shows that it multiplies on the CUDA cores."""
        return bool(self.matrix_flops and _OFF_TENSOR_CORES.search(self.tactic))

    @property
    def weight_bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands if operand.role == Role.WEIGHT)


def _block_key(layer: LayerResult) -> tuple[object, ...]:
    unknown = layer.name if layer.bound is None and not layer.flops else ""  # nothing shows that these are alike
    return layer.kind, layer.family, layer.precision, layer.macs, layer.flops, layer.bytes, unknown


def repeated_blocks(layers: Iterable[LayerResult]) -> list[list[LayerResult]]:
    """The same layer of repeated blocks together, and the group that takes longest first."""
    groups = grouped(layers, _block_key)
    return sorted(groups, key=lambda group: -sum(layer.ms for layer in group))


@dataclass(frozen=True, slots=True)
class RangeTiming:
    """One point of an optimization profile, on the engine for the whole range and on one built for that shape."""

    profile: int
    point: str  # min, opt or max
    shapes: dict[str, tuple[int, ...]]
    ranged_ms: float
    dedicated_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The model in one precision, with its layers in execution order."""

    precision: Precision
    precision_known: bool = True  # False where a recording does not state it; the run is then "as-is"
    source: Source
    tensorrt: str = ""  # the version that it was recorded with, or forecast for
    roofline_ms: float
    forecast_ms: float | None
    forecast_low_ms: float | None = None  # four timings in five fall between these two
    forecast_high_ms: float | None = None
    measured_ms: float | None = None  # `latency_ms` where known, else `profiled_ms`
    latency_ms: float | None = None  # end to end, timed without the profiler
    traced_ms: float | None = None  # from the first traced kernel's start to the last one's end
    profiled_ms: float | None = None  # the sum of the profile's rows
    unmatched_ms: float | None = None
    anchor: str = ""  # the measurement that the forecast is scaled to, such as "measured in FP16"
    range_timings: tuple[RangeTiming, ...] = ()
    notes: tuple[str, ...] = ()
    layers: tuple[LayerResult, ...]

    @property
    def ms(self) -> float:
        """The best known time: measured, or else forecast."""
        return self.measured_ms or self.forecast_ms or 0.0

    @property
    def measured(self) -> bool:
        """Whether `ms` is. Its layers' times are only where there is a `profiled_ms`."""
        return self.source == Source.MEASURED

    @property
    def counted(self) -> bool:
        """Whether the GPU's counters give its limits."""
        return any(layer.counters for layer in self.layers)

    @property
    def fully_counted(self) -> bool:
        """Whether they hold every metric that decides a limit. Where one is missing, the forecast may stand in."""
        return self.counted and all(layer.counters.complete for layer in self.layers if layer.counters)

    @property
    def layers_ms(self) -> float:
        """What shares are taken of. Traced kernels overlap or leave gaps, so this can differ a little from `ms`."""
        return sum(layer.ms for layer in self.layers)

    def __repr__(self) -> str:
        return f"<Run: {self.precision}, {self.source}, {self.ms:.4g} ms, {len(self.layers):,} layers>"

    def kernels(self) -> list[LayerResult]:
        """The layers, with each opaque region replaced by its estimated parts."""
        return [part for layer in self.layers for part in layer.parts or (layer,)]

    def regions(self) -> list[LayerResult]:
        """The opaque layers: many kernels that TensorRT times as one."""
        return [layer for layer in self.layers if layer.family == Family.REGION]

    def main_precision(self) -> str:
        """The one whose roof matters most: that of the run, or of most of its work if no layer has it."""
        layers = self.kernels()
        if not layers or self.precision.value in {layer.precision for layer in layers}:
            return self.precision
        work = dict.fromkeys((layer.precision for layer in layers), 0)
        for layer in layers:
            work[layer.precision] += layer.flops
        return max(work, key=work.__getitem__)

    def limit_shares(self) -> dict[Limit | None, float]:
        """Of the layers' time, the part under each limit, the largest first. None is for unknown work."""
        times: dict[Limit | None, float] = {}
        for layer in self.kernels():
            times[layer.limit] = times.get(layer.limit, 0) + layer.ms
        total = sum(times.values())
        return {limit: ms / total for limit, ms in sorted(times.items(), key=lambda item: -item[1]) if ms}

    def share(self, bound: Bound | None) -> float:
        """Of the layers' time, the part on one side of the ridge, or with None the part on no known side."""
        layers = self.kernels()
        return sum(layer.ms for layer in layers if layer.bound == bound) / (sum(layer.ms for layer in layers) or 1)


@dataclass(frozen=True, slots=True)
class Uncounted:
    node: str
    op: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSummary:
    name: str  # the file's name, never its folder
    macs: int
    flops: int
    parameters: int
    complete: bool
    uncounted: tuple[Uncounted, ...] = ()
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batch: int | None = None
    notes: tuple[str, ...] = ()  # what was assumed, and how to complete a partial total
    modules: dict[str, str] = field(default_factory=dict)  # of each node whose name does not hold its module

    def path(self, layer: LayerResult) -> str:
        """The name that a report gives a layer: that of its lead node, with the module."""
        return path_of(layer.lead, self.modules.get(layer.lead, ""))


@dataclass(frozen=True, slots=True, kw_only=True)
class Attainable:
    """Ceilings that a device was measured to sustain."""

    bandwidth_gbs: float | None = None
    l2_bandwidth_gbs: float | None = None
    launch_us: float | None = None
    tflops: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class HardwareSummary:
    name: str
    bandwidth_gbs: float
    peak_tflops: dict[str, float]  # as in the hardware file: fp32 and fp16_cuda are CUDA cores, the rest tensor cores
    matrix_tflops: dict[str, float]  # the roof over matrix work in each precision: fp32 is TF32 where the GPU has it
    attainable: Attainable = Attainable()
    memory_gb: float | None = None
    l2_bandwidth_gbs: float | None = None  # measured, or else estimated from the SMs
    validation: str = ""  # how far the forecast was checked on this device
    sources: dict[str, str] = field(default_factory=dict)

    def ridge(self, precision: str) -> float:
        """In FLOPs per byte: matrix work of a higher intensity is compute-bound."""
        return self.matrix_tflops.get(precision, self.matrix_tflops["fp32"]) * 1000 / self.bandwidth_gbs


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One piece of advice, about a layer or a group of like layers."""

    topic: str  # precision, qdq, fusion, batch, alignment, sparsity, launch, reformat, efficiency, accuracy...
    action: str  # a short imperative
    reason: str  # a sentence with numbers
    saving_ms: float | None = None  # forecast, for the whole group; savings of different findings overlap
    ceiling: bool = False  # the saving is an upper bound, or needs another model
    layers: tuple[str, ...] = ()
    precision: str | None = None  # the one to use
    bounds: dict[str, Bound | None] = field(default_factory=dict)  # by precision
    command: str = ""  # for a shell: it takes the advice, or shows what it would gain
    purpose: str = ""  # which of those, and what the command needs

    @property
    def is_detail(self) -> bool:
        """Whether it only spells out the plan for some layers."""
        return self.topic == "precision" and bool(self.layers)


@dataclass(frozen=True, slots=True, kw_only=True)
class Gains:
    """How many times as fast the run in the headline would be, by the forecast."""

    twice_bandwidth: float  # of DRAM
    twice_tensor_rate: float
    no_launch_cost: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Advice:
    verdict: tuple[str, ...] = ()  # a few plain sentences, the answer first
    precision: str | None = None  # the run to deploy; "int8" is the planned mix of INT8 and FP16
    gains: Gains | None = None
    findings: tuple[Finding, ...] = ()  # one of each topic first, and then the others; each part by time saved
    plan: Run | None = None  # the forecast of what is recommended, where that is none of the result's runs
    trtexec: str = ""  # the command that profiles this model on the target
    nsys: str = ""  # the one that then traces its engine, for --trace
    ncu: str = ""  # and the one that counts it, for --counters

    def leading(self) -> list[Finding]:
        """The first finding of each topic: the different things to do."""
        actions = [finding for finding in self.findings if not finding.is_detail]
        return [group[0] for group in grouped(actions, lambda x: _SAME_ACTION.get(x.topic, x.topic))]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Result(Answer):
    schema: int = SCHEMA
    model: ModelSummary
    hardware: HardwareSummary
    runs: tuple[Run, ...]
    advice: Advice = Advice()

    def run(self, precision: str) -> Run:
        """The first run in this precision."""
        for run in self.runs:
            if run.precision == precision:
                return run
        raise RooflineError(f"No {precision} run here; there is {', '.join(run.precision for run in self.runs)}.")

    def as_is_twin(self) -> Run | None:
        """The run that a graph in its own types only repeats, as a typed INT8 graph repeats its INT8 run."""
        own = next((run for run in self.runs if run.precision == Precision.AS_IS and not run.measured), None)
        return next((run for run in self.runs if own and run is not own and run.layers == own.layers), None)

    def distinct_runs(self) -> list[Run]:
        """Those that a report shows."""
        repeats = self.as_is_twin() is not None
        return [run for run in self.runs if not (repeats and run.precision == Precision.AS_IS)]

    def headline(self) -> str:
        return f"{self.model.name} on {self.hardware.name}. {' '.join(self.advice.verdict)}"

    def _repr_html_(self) -> str:
        from roofline.report.html import render_inline

        return render_inline(self)


def load(path: PathLike) -> Result:
    """Opens a result that `--json` or `Result.save` wrote."""
    return load_as(path, lambda keys: Result)
