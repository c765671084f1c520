"""What `quantize` returns."""

from dataclasses import dataclass, field

from roofline.result.saved import SCHEMA, Answer
from roofline.terms import DType, Term


class TaskName(Term):
    """What a model is judged as."""

    CLASSIFICATION = "classification"
    MULTI_LABEL = "multi-label"
    DETECTION = "detection"
    SEGMENTATION = "segmentation"
    EMBEDDINGS = "embeddings"
    LANGUAGE = "language-model"
    TENSORS = "tensors"  # no task: part by part
    METRIC = "metric"  # the user's function


class RepairName(Term):
    """A change of weights that makes INT8 lose less, and costs no time."""

    EQUALIZING = "equalizing"
    SMOOTHING = "smoothing"
    SHIFTING = "shifting"
    ROUNDING = "rounding"


@dataclass(frozen=True, kw_only=True)
class Repair:
    name: RepairName
    places: tuple[str, ...]  # a tensor of each stream that was rescaled, those shifted, or the nodes rounded


@dataclass(frozen=True, kw_only=True)
class Measure:
    name: str
    loss: float
    low: float  # of the loss's 95% interval
    high: float
    fp32_value: float | None = None  # the measure itself, where it is against labels
    value: float | None = None


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """Against the FP32 model, on samples that neither calibrated the model nor picked its plan."""

    samples: int
    loss: float  # what the tolerance applies to
    loss_low: float | None = None  # of its 95% interval
    loss_high: float | None = None
    measure: str = ""  # the one that gave the loss
    certain: bool = False  # the samples are enough to show that the tolerance holds
    doubt: str | None = None  # why they say little about the task
    measures: tuple[Measure, ...] = ()
    cosine: float  # the mean over samples, of the worst output
    largest_error: float
    top1_agreement: float | None = None
    accuracy: float | None = None
    fp32_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class SampleCounts:
    calibrating: int
    picking: int
    certifying: int


@dataclass(frozen=True, kw_only=True)
class Guard:
    reason: str
    nodes: tuple[str, ...]  # kept in FP32
    cost_ms: float | None  # by the forecast; None with no device


@dataclass(frozen=True, kw_only=True)
class SoftmaxRange:
    node: str
    low: float | None  # None where a mask sets it
    high: float
    safe: bool


@dataclass(frozen=True, kw_only=True)
class Tradeoff:
    int8_layers: int
    fp8_layers: int = 0
    forecast_ms: float
    loss: float  # on the samples that pick the plan
    written: bool = False

    @property
    def quantized_layers(self) -> int:
        return self.int8_layers + self.fp8_layers


class Origin(Term):
    """Why `--measure` built an engine."""

    BASELINE = "baseline"  # FP16, but for the layers that the user pinned
    PLAN = "plan"  # by the forecast
    REPLAN = "corrected plan"  # by the times of the engines before it
    RIVAL = "rival"  # wins if the 8-bit kernels that were not timed yet beat their forecast
    REBUILD = "rebuild"  # the winner, with its kernels picked afresh
    RESERVE = "reserve"  # with half the estimated loss of a winner that failed its certificate


class Ending(Term):
    COMPLETE = "complete"
    BUDGET = "budget"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True, kw_only=True)
class TimedEngine:
    origin: Origin
    quantized_layers: int
    forecast_ms: float | None
    measured_ms: float | None  # None where it failed
    build_s: float | None
    loss: float | None  # on the samples that pick the plan; None where it was not the fastest so far
    failure: str | None = None
    written: bool = False


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What `--measure` found on the GPU."""

    gpu: str
    tensorrt: str
    engine_file: str | None
    measured_ms: float
    baseline_ms: float
    simulated: Accuracy  # of the same model on the same samples, in ONNX Runtime
    engines: tuple[TimedEngine, ...]
    ending: Ending


@dataclass(frozen=True, kw_only=True, repr=False)
class Quantized(Answer):
    schema: int = SCHEMA
    verdict: tuple[str, ...]
    output: str
    precision: str
    forecast_ms: float | None  # None with no device
    forecast_low_ms: float | None = None  # four timings in five fall between these two
    forecast_high_ms: float | None = None
    fp16_forecast_ms: float | None
    int8_layers: tuple[str, ...] = ()
    fp8_layers: tuple[str, ...] = ()
    planned_type: DType | None = DType.INT8  # that the layers were tried in, whether or not any kept it
    excluded_nodes: tuple[str, ...] = ()  # every node that is not quantized, for ModelOpt
    moved_back: tuple[str, ...] = ()  # the layers that would be faster in 8 bits, but are FP16 for accuracy
    unlike_ranges: tuple[str, ...] = ()  # the layers that are FP16 so that very different ranges share no scale
    model: str = ""
    hardware: str | None = None
    task: TaskName | None = None
    preprocessing: str | None = None  # what was done to images
    method: str | None = None  # of calibration
    repairs: tuple[Repair, ...] = ()
    sample_counts: SampleCounts | None = None
    accuracy: Accuracy | None = None  # of the real engine, where there is a `measurement`
    measurement: Measurement | None = None
    retyped: dict[str, DType] = field(default_factory=dict)  # the inputs and outputs that --io changed
    tolerance: float
    sensitivity: dict[str, float] = field(default_factory=dict)  # each layer's estimated part of the loss, worst first
    tradeoffs: tuple[Tradeoff, ...] = ()
    guards: tuple[Guard, ...] = ()
    softmax_ranges: tuple[SoftmaxRange, ...] = ()
    trtexec: str
    notes: tuple[str, ...] = ()

    @property
    def quantized_layers(self) -> tuple[str, ...]:
        return self.int8_layers or self.fp8_layers
