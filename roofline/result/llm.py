"""What `llm` returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from roofline.result.analysis import HardwareSummary
from roofline.result.saved import SCHEMA, Answer
from roofline.terms import Bound, DType, Precision


@dataclass(frozen=True, kw_only=True)
class PhaseLayer:
    """One layer of a block, summed over the blocks that have it."""

    name: str
    count: int
    family: str
    precision: DType
    macs: int
    flops: int
    bytes: int
    weight_bytes: int  # of `bytes`
    bound: Bound
    roofline_ms: float
    forecast_ms: float


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One pass of the model: over the prompts, or for one more token of each sequence."""

    macs: int  # as run: without masked scores, and with logits for the last position only
    flops: int
    bytes: int
    bound: Bound  # that of most of its time
    roofline_ms: float
    forecast_ms: float
    layers: tuple[PhaseLayer, ...]
    forecast_low_ms: float | None = None
    forecast_high_ms: float | None = None

    @classmethod
    def of(cls, layers: Sequence[PhaseLayer], low: float, high: float) -> "Phase":
        """Its likely range is from `low` to `high` times its forecast."""
        forecast_ms = sum(layer.forecast_ms for layer in layers)
        computing_ms = sum(layer.forecast_ms for layer in layers if layer.bound == Bound.COMPUTE)
        return cls(
            macs=sum(layer.macs for layer in layers),
            flops=sum(layer.flops for layer in layers),
            bytes=sum(layer.bytes for layer in layers),
            bound=Bound.COMPUTE if 2 * computing_ms > forecast_ms else Bound.BANDWIDTH,
            roofline_ms=sum(layer.roofline_ms for layer in layers),
            forecast_ms=forecast_ms,
            layers=tuple(layers),
            forecast_low_ms=forecast_ms * low,
            forecast_high_ms=forecast_ms * high,
        )


@dataclass(frozen=True, kw_only=True)
class LlmPoint:
    """One batch in one precision."""

    batch: int
    precision: Precision
    kv_precision: DType
    first_token_ms: float  # the whole batch's prompts
    token_ms: float  # each further token, on average
    tokens_per_s: float  # of all the sequences, while decoding
    total_ms: float  # until the last token
    token_ms_by_context: tuple[tuple[int, float], ...]  # from the first further token to the last
    weight_bytes: int
    kv_cache_bytes: int  # once the last token is in it
    activation_bytes: int
    fits: bool | None  # None where the device's memory is not known
    largest_batch: int | None  # that fits, at this context
    largest_context: int | None  # that fits at this batch, up to the model's own limit
    prefill: Phase
    decode: Phase  # half way through

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.kv_cache_bytes + self.activation_bytes


@dataclass(frozen=True, kw_only=True)
class Crossover:
    """The batches from which decoding stops waiting for the weights. None where no batch is large enough."""

    precision: Precision
    compute_bound_batch: int | None  # the products with the weights are past the ridge
    cache_bound_batch: int | None  # the cache is more bytes to read than the weights


@dataclass(frozen=True, kw_only=True)
class Gain:
    """A narrower type for the weights or for the cache, against 16 bits for both."""

    batch: int
    precision: Precision
    kv_precision: DType
    first_token_speedup: float
    token_speedup: float
    memory_bytes: int
    fits: bool | None
    largest_batch: int | None


@dataclass(frozen=True, kw_only=True)
class DecoderSummary:
    name: str
    description: str
    parameters: int
    macs: int  # of one prompt, as `analyze` counts an export: with every score, and logits for every position
    context_limit: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Llm(Answer):
    schema: int = SCHEMA
    verdict: tuple[str, ...]
    model: DecoderSummary
    hardware: HardwareSummary
    prompt: int
    generate: int
    points: tuple[LlmPoint, ...]
    crossovers: tuple[Crossover, ...]
    gains: tuple[Gain, ...]
    exported_token_ms: float | None = None  # the ONNX graph itself at batch 1, with its copies of the cache
    notes: tuple[str, ...] = ()
