"""What `llm` found, in sentences."""

from collections.abc import Iterator

from roofline.decoder.architecture import Decoder
from roofline.decoder.server import PREFILL_CHUNK
from roofline.result.llm import Gain, Llm, LlmPoint, Phase
from roofline.target.hardware import Hardware
from roofline.terms import BITS
from roofline.units import counted, rough, rough_duration, rough_range, scaled, speedup

_NOTABLY_SLOWER = 1.1


def described(decoder: Decoder) -> str:
    attention = decoder.blocks[0].attention
    parts = [f"{counted(len(decoder.blocks), 'block')} of width {decoder.width:,}", counted(attention.heads, "head")]
    if attention.kv_heads < attention.heads:
        parts[-1] += f" that share {attention.kv_heads:,} in the cache"
    if windows := [block.attention.window for block in decoder.blocks if block.attention.window]:
        parts.append(f"a window of {windows[0]:,} tokens in {counted(len(windows), 'block')}")
    if experts := next((block.experts for block in decoder.blocks if block.experts), None):
        parts.append(f"{experts.chosen} of {experts.count} experts a token")
    if decoder.tied:
        parts.append("tied embeddings")
    return ", ".join(parts)


def verdict(result: Llm) -> Iterator[str]:
    fitting = [point for point in result.points if point.fits is not False]
    first = fitting[0] if fitting else result.points[0]
    speed = (
        f"batch {first.batch:,} in {first.precision.upper()}, the first token takes a forecast "
        f"{_likely(first.first_token_ms, first.prefill)} and each further one {_likely(first.token_ms, first.decode)}: "
        f"{rough(first.tokens_per_s)} tokens a second."
    )
    if fitting:
        yield f"At {speed}"
        fastest = max(fitting, key=lambda point: point.tokens_per_s)
        if fastest is not first:
            yield (
                f"The most here is {rough(fastest.tokens_per_s)} tokens a second, at batch {fastest.batch:,} in "
                f"{fastest.precision.upper()}, with {rough_duration(fastest.token_ms)} a token."
            )
        yield _memory(result, first)
        yield _crossover(result, first)
        yield _gains(result)
    else:
        yield f"It does not fit in {result.hardware.memory_gb:g} GB. {_memory(result, first)}"
        yield from _what_fits(result)
        yield f"If it did fit, at {speed}"
    context, limit = result.prompt + result.generate, result.model.context_limit
    if limit and context > limit:
        yield f"The model is made for {limit:,} tokens at most, and this asks for {context:,}."


def _likely(ms: float, phase: Phase) -> str:
    low, high = ((end or 0) * ms / phase.forecast_ms for end in (phase.forecast_low_ms, phase.forecast_high_ms))
    return f"{rough_duration(ms)} (likely {rough_range(low, high)})"


def _memory(result: Llm, point: LlmPoint) -> str:
    context = result.prompt + result.generate
    sizes = (
        f"The weights take {scaled(point.weight_bytes, 'B')} in {point.precision.upper()}, and the cache "
        f"{scaled(point.kv_cache_bytes / point.batch, 'B')} for each sequence of {context:,} tokens."
    )
    if not point.largest_batch:
        return sizes
    return f"{sizes} The largest batch that fits is {point.largest_batch:,}."


def _narrowed(gain: Gain) -> str:
    return "an 8-bit cache" if BITS[gain.kv_precision] == 8 else f"{gain.precision.upper()} weights"


def _gains(result: Llm) -> str:
    plain, *narrower = (gain for gain in result.gains if gain.batch == result.gains[0].batch)
    speeds = ", ".join(f"{speedup(gain.token_speedup)} with {_narrowed(gain)}" for gain in narrower)
    return f"Against {plain.precision.upper()}, decoding at batch {plain.batch:,} runs at {speeds}."


def _what_fits(result: Llm) -> Iterator[str]:
    fitting = [gain for gain in result.gains if gain.fits and gain.batch == result.points[0].batch]
    if not fitting:
        yield "No narrower type makes it fit."
        return
    yield f"It fits with {', or '.join(map(_narrowed, fitting))}."


def _crossover(result: Llm, point: LlmPoint) -> str:
    crossover = next(each for each in result.crossovers if each.precision == point.precision)
    turns = [
        (crossover.cache_bound_batch, "the cache is more to read than the weights"),
        (crossover.compute_bound_batch, "the products are compute-bound"),
    ]
    reached = sorted((batch, what) for batch, what in turns if batch)
    if not reached:
        return "Decoding waits for the weights at any batch."
    said = "; ".join(f"from batch {batch:,} {what}" for batch, what in reached)
    if point.largest_batch and reached[0][0] > point.largest_batch:
        return f"Decoding waits for the weights at every batch that fits: only {said}."
    if reached[0][0] == 1:
        return f"Decoding never waits mostly for the weights: {said}."
    return f"Decoding waits for the weights at small batches: {said}."


def notes(result: Llm, decoder: Decoder, hardware: Hardware) -> Iterator[str]:
    yield (
        "These are forecasts of one GPU's kernels. Serving overheads (scheduling, sampling, tokenizing, the network) "
        "and several GPUs are left out."
    )
    yield (
        "The model is priced as a server runs it: fused attention that skips masked scores, a cache updated in place, "
        "and logits for the last position only."
    )
    served = next((p for p in result.points if p.batch == 1 and BITS[p.precision] == BITS[p.kv_precision] == 16), None)
    if served and result.exported_token_ms and result.exported_token_ms > _NOTABLY_SLOWER * served.token_ms:
        yield (
            f"Built just as it is exported, the graph takes {rough_duration(result.exported_token_ms)} a token at "
            f"batch 1, not {rough_duration(served.token_ms)}. `roofline analyze` shows where."
        )
    yield from decoder.notes
    if decoder.has_experts:
        yield "The router is taken to favour no expert. A real one does, and a batch then reads fewer weights."
    own = decoder.stored_as
    exception = ", but for what the file itself quantizes" if own and (own.head or own.embedding) else ""
    yield (
        "INT8 and FP8 are for the blocks' weights and their inputs, and INT4 for the weights alone. The embedding and "
        f"the head keep 16 bits{exception}. What narrow types cost in accuracy is not judged."
    )
    yield (
        f"Memory is the weights, the cache, and the activations of {PREFILL_CHUNK:,} tokens at a time. Leave room "
        "for the runtime, and on a Jetson for the system."
    )
    if hardware.serving:
        yield (
            f"The kernels' speeds are fitted to NVIDIA's timings of TensorRT-LLM on the {hardware.serving.upper()}. "
            "On a 7B model their sum was within 10% in most cases, but the L40S decoded faster than is forecast."
        )
    else:
        yield f"No server's kernels were timed on this device, so these are TensorRT's. {hardware.validation}"
