"""A decoder in one precision on one target: the time and the memory of its steps."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from roofline.cost.interval import interval_ms
from roofline.cost.roofs import predicted_run
from roofline.decoder.architecture import Decoder, Quantization
from roofline.decoder.build import CONTEXT, EMBEDDING, HEAD, NEW_TOKENS, build_step
from roofline.graph.inputs import MAX_SIZE, Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.grouping import grouped
from roofline.ir import size_in_bytes
from roofline.layers.layer import Layer
from roofline.layers.placement import INT4_BLOCK, Placement
from roofline.result.analysis import LayerResult, Operand
from roofline.result.llm import Phase, PhaseLayer
from roofline.studies.memory import scratch_bytes, stored_weights
from roofline.target.hardware import serving_hardware
from roofline.target.target import Target
from roofline.terms import BITS, FLOATS, Bound, DType, Precision, Role
from roofline.variants import Variants
from roofline.work.count import count

PREFILL_CHUNK = 8192  # tokens: a server takes a longer prompt in parts, which bounds its activations
_TIMES_L2 = 4  # the blocks that are laid out hold so many times the L2 cache, so that none stays in it


class Server:
    def __init__(self, decoder: Decoder, target: Target, precision: Precision, cache: DType | None = None) -> None:
        """With no type for the `cache`, it has that of the floats."""
        target.hardware.require(precision)
        self.decoder, self.precision = decoder, precision
        self.target = replace(target, hardware=serving_hardware(target.hardware))
        self.floats = DType(precision) if DType(precision) in FLOATS else target.floats
        self.cache = cache or self.floats
        self.step = build_step(decoder, self.floats, self.cache, copies=self._copies())
        self._model = read_model(self.step.proto)
        own = decoder.stored_as
        self._quantization = own if own and own.precision == precision else Quantization(precision=precision)
        self._placement = self._placed()
        self._phases: dict[tuple[int, int, int], Phase] = {}

    def _copies(self) -> int:
        """Of each kind of block."""
        one_of_each = sum(block.weights_a_token(self.decoder.width) for block in self.decoder.block_counts)
        l2_bytes = (self.target.hardware.l2_mib or 0) * 2**20
        return math.ceil(_TIMES_L2 * l2_bytes / size_in_bytes(one_of_each, DType(self.precision)))

    def _placed(self) -> Placement:
        """Eight bits are for a product's inputs too."""
        dtype = DType(self.precision)
        if dtype in FLOATS:
            return Placement()
        products = [*self.step.projections, HEAD] if self._quantization.head else self.step.projections
        weights = {(name, 1): dtype for name in products}
        if self._quantization.embedding:
            weights[EMBEDDING, 0] = dtype
        if BITS[dtype] < 8:
            return Placement(weights=weights)
        return Placement(dtype, frozenset((name, 0) for name in products), weights)

    def variants(self, batch: int, new_tokens: int, context: int) -> Variants:
        workload = count(resolve(self._model, Sizes(batch, dims={NEW_TOKENS: new_tokens, CONTEXT: context})))
        if workload.uncounted:
            raise RuntimeError(f"The decoder's own graph was built wrongly: {workload.uncounted[0]}")
        return Variants(workload)

    def layers(self, variants: Variants) -> list[Layer]:
        engine = variants.engine(self.target.tensorrt, self.floats, self._placement)
        block = self._quantization.block or INT4_BLOCK
        return [_with_block_scales(layer, block, self.floats) for layer in engine.layers(self._placement)]

    def prefill(self, batch: int, prompt: int) -> Phase:
        return self._phase(batch, prompt, prompt)

    def decode(self, batch: int, context: int) -> Phase:
        """One token for each sequence. The `context` counts it."""
        return self._phase(batch, 1, context)

    def _phase(self, batch: int, new_tokens: int, context: int) -> Phase:
        sizes = batch, new_tokens, context
        if sizes not in self._phases:
            run = predicted_run(self.precision, self.layers(self.variants(*sizes)), self.target)
            groups = grouped(run.layers, lambda layer: (_name_in_block(layer), layer.precision))
            low, high = (ms / run.ms for ms in interval_ms(run.layers, self.target.constants))
            self._phases[sizes] = Phase.of([self._summed(group) for group in groups], low, high)
        return self._phases[sizes]

    def _summed(self, group: Sequence[LayerResult]) -> PhaseLayer:
        """One layer of a block, over all the model's blocks."""
        repeated = [(layer, self.step.times(layer.name)) for layer in group]
        return PhaseLayer(
            name=_name_in_block(group[0]),
            count=sum(times for _, times in repeated),
            family=group[0].family,
            precision=group[0].precision,
            macs=sum(layer.macs * times for layer, times in repeated),
            flops=sum(layer.flops * times for layer, times in repeated),
            bytes=sum(layer.bytes * times for layer, times in repeated),
            weight_bytes=sum(layer.weight_bytes * times for layer, times in repeated),
            bound=group[0].bound or Bound.BANDWIDTH,
            roofline_ms=sum(layer.roofline_ms * times for layer, times in repeated),
            forecast_ms=sum(layer.ms * times for layer, times in repeated),
        )

    @functools.cached_property
    def _chunk(self) -> tuple[int, int]:
        """The bytes of the weights, and of the activations of a whole chunk of a prompt."""
        variants = self.variants(1, PREFILL_CHUNK, PREFILL_CHUNK)
        layers = self.layers(variants)
        weights = sum(size * self.step.times(name) for name, size in stored_weights(layers).items())
        return weights, scratch_bytes(variants.flow, layers)

    @property
    def weight_bytes(self) -> int:
        return self._chunk[0]

    def cache_bytes(self, batch: int, context: int) -> int:
        return batch * self.decoder.cache_bytes(context, self.cache)

    def activation_bytes(self, batch: int, prompt: int) -> int:
        tokens = max(min(batch * prompt, PREFILL_CHUNK), batch)
        logits = size_in_bytes(batch * (self.decoder.logits or 0), DType.FP32)  # a sampler widens them
        return self._chunk[1] * tokens // PREFILL_CHUNK + logits

    def memory_bytes(self, batch: int, prompt: int, context: int) -> int:
        return self.weight_bytes + self.cache_bytes(batch, context) + self.activation_bytes(batch, prompt)

    def fits(self, batch: int, prompt: int, context: int) -> bool | None:
        """None where the device's memory is not known."""
        memory_gb = self.target.hardware.memory_gb
        return None if memory_gb is None else self.memory_bytes(batch, prompt, context) <= memory_gb * 1e9

    def largest_batch(self, prompt: int, context: int) -> int | None:
        if self.target.hardware.memory_gb is None:
            return None
        return bisect.bisect(range(1, MAX_SIZE), False, key=lambda batch: not self.fits(batch, prompt, context))

    def largest_context(self, batch: int) -> int | None:
        """Up to the model's own limit. All of it may be prompt."""
        if self.target.hardware.memory_gb is None:
            return None
        contexts = range(1, (self.decoder.context_limit or MAX_SIZE) + 1)
        return bisect.bisect(contexts, False, key=lambda context: not self.fits(batch, context, context))


def _name_in_block(layer: LayerResult) -> str:
    return layer.name.rpartition("/")[2].partition(".")[0] if layer.nodes else "conversions"


def _with_block_scales(layer: Layer, block: int, floats: DType) -> Layer:
    """Four-bit weights come with a scale for each block of them."""
    scales = []
    for weight in layer.operands:
        if weight.role == Role.WEIGHT and weight.dtype == DType.INT4:
            shape = (math.ceil(math.prod(weight.shape) / block),)
            read = size_in_bytes(2 * weight.bytes // block, floats)
            scales.append(Operand(f"{weight.name}.scales", Role.WEIGHT, shape, floats, read))
    return layer._replace(operands=(*layer.operands, *scales)) if scales else layer
