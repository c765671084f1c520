"""The result of `llm`, as a document."""

from roofline.report.chart import Curve, LineChart, Shown, roof_guide
from roofline.report.document import Document, Mark, Table
from roofline.result.llm import Llm, LlmPoint, Phase
from roofline.terms import BITS
from roofline.units import duration, figure, rough, rough_duration, scaled, speedup, spelled_count

_BEST = "most that fits"


def llm_document(result: Llm) -> Document:
    fitting = [point for point in result.points if point.fits is not False]
    first = (fitting or result.points)[0]
    best = max(fitting, key=lambda point: point.tokens_per_s, default=None)
    model = result.model
    return Document(
        title=f"{model.name} on {result.hardware.name}",
        facts=[
            f"{spelled_count(model.parameters)} parameters: {model.description}.",
            f"Prompts of {result.prompt:,} tokens, and answers of {result.generate:,}.",
        ],
        verdict=result.verdict,
        tables=[_speeds(result, best), _memory(result, best), _gains(result), _phases(result, first), _layers(first)],
        charts=[_throughput(result, best), _roofline(result, first), _by_context(result, first)],
        notes=result.notes,
    )


def _types(precision: str, kv_precision: str) -> str:
    cache = f", {kv_precision.upper()} cache" if BITS[kv_precision] != max(BITS[precision], 16) else ""
    return precision.upper() + cache


def _fits(fits: bool | None) -> str:
    return {True: "yes", False: "no", None: "not known"}[fits]


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _marks(result: Llm, best: LlmPoint | None) -> dict[int, Mark]:
    marks = {index: Mark.WORSE for index, point in enumerate(result.points) if point.fits is False}
    return marks | {index: Mark.CHOSEN for index, point in enumerate(result.points) if point is best}


def _speeds(result: Llm, best: LlmPoint | None) -> Table:
    rows = [
        [
            _types(point.precision, point.kv_precision),
            f"{point.batch:,}",
            rough_duration(point.first_token_ms),
            rough_duration(point.token_ms),
            rough_duration(point.token_ms_by_context[-1][1]),
            rough(point.tokens_per_s),
            _fits(point.fits),
        ]
        for point in result.points
    ]
    return Table(
        "Forecast speed",
        ["Precision", ">Batch", ">First token", ">A token", ">The last", ">Tokens/s", "Fits"],
        rows,
        marks=_marks(result, best),
        chosen_as=_BEST,
        meanings={
            "First token": "the wait for the whole batch's prompts, or prefill",
            "A token": "each further one on average, or decode",
            "The last": "with the longest context",
            "Tokens/s": "of all sequences together",
            "Fits": "in the device's memory",
        },
        legend="The marked row gives the most tokens a second and fits." if best else "",
    )


def _memory(result: Llm, best: LlmPoint | None) -> Table:
    rows = [
        [
            _types(point.precision, point.kv_precision),
            f"{point.batch:,}",
            *(scaled(size, "B") for size in (point.weight_bytes, point.kv_cache_bytes, point.memory_bytes)),
            _count(point.largest_batch),
            _count(point.largest_context),
        ]
        for point in result.points
    ]
    memory_gb, limit = result.hardware.memory_gb, result.model.context_limit
    return Table(
        f"Memory, of {memory_gb:g} GB" if memory_gb else "Memory",
        ["Precision", ">Batch", ">Weights", ">Cache", ">In all", ">Max batch", ">Max context"],
        rows,
        marks=_marks(result, best),
        chosen_as=_BEST,
        meanings={
            "Cache": "the keys and values of every token so far",
            "In all": "with the activations",
            "Max batch": f"that fits, at {result.prompt + result.generate:,} tokens each",
            "Max context": "that fits at the row's batch" + (f", up to the model's {limit:,}" if limit else ""),
        },
    )


def _gains(result: Llm) -> Table:
    rows = [
        [
            _types(gain.precision, gain.kv_precision),
            f"{gain.batch:,}",
            speedup(gain.first_token_speedup),
            speedup(gain.token_speedup),
            scaled(gain.memory_bytes, "B"),
            _fits(gain.fits),
            _count(gain.largest_batch),
        ]
        for gain in result.gains
    ]
    return Table(
        "What narrower types gain",
        ["Precision", ">Batch", ">First token", ">A token", ">Memory", "Fits", ">Max batch"],
        rows,
        legend="Each is a forecast speed-up over 16-bit weights and cache at the same batch.",
    )


def _phases(result: Llm, shown: LlmPoint) -> Table:
    rows = [
        [
            name,
            f"{point.batch:,}",
            figure(phase.flops / phase.bytes),
            phase.bound,
            rough(_tflops(phase)),
            rough(phase.bytes / phase.forecast_ms / 1e6),
            duration(phase.roofline_ms),
        ]
        for point in result.points
        if point.precision == shown.precision
        for name, phase in (("Prefill", point.prefill), ("Decode", point.decode))
    ]
    return Table(
        f"Prefill and decode on the roofline, in {shown.precision.upper()}",
        ["Phase", ">Batch", ">FLOP/byte", "Bound", ">TFLOP/s", ">GB/s", ">Roofline"],
        rows,
        meanings={
            "Bound": f"compute above the ridge of {figure(result.hardware.ridge(_roof(shown)))} FLOP/byte",
            "TFLOP/s and GB/s": "at the forecast",
            "Roofline": "the time at the data sheet's peaks, which no kernel reaches",
        },
    )


def _layers(point: LlmPoint) -> Table:
    prefill = {layer.name: layer for layer in point.prefill.layers}
    rows = []
    for layer in sorted(point.decode.layers, key=lambda layer: -layer.forecast_ms):
        row = [layer.name, f"{layer.count:,}", f"{layer.forecast_ms / point.decode.forecast_ms:.0%}", layer.bound]
        if same := prefill.get(layer.name):
            rows.append([*row, f"{same.forecast_ms / point.prefill.forecast_ms:.0%}", same.bound])
    return Table(
        f"Where the time goes, at batch {point.batch:,} in {point.precision.upper()}",
        ["Layer", ">Count", ">Of decode", "Bound", ">Of prefill", "Bound"],
        rows,
        ranked=True,
        meanings={"Count": "the blocks that have it", "Of decode, of prefill": "its share of that phase's forecast"},
    )


def _roof(point: LlmPoint) -> str:
    """Four-bit weights are multiplied as 16-bit floats."""
    return "fp16" if BITS[point.precision] < 8 else point.precision


def _tflops(phase: Phase) -> float:
    return phase.flops / phase.forecast_ms / 1e9


def _roofline(result: Llm, shown: LlmPoint) -> LineChart:
    points = [point for point in result.points if point.precision == shown.precision]
    labels = tuple(f"batch {point.batch:,}" for point in points)
    phases = {"Decode": [point.decode for point in points], "Prefill": [point.prefill for point in points]}
    curves = [
        Curve(name, tuple(step.flops / step.bytes for step in steps), tuple(map(_tflops, steps)), colour, hover=labels)
        for colour, (name, steps) in enumerate(phases.items())
    ]
    guide = roof_guide(result.hardware, _roof(shown), curves)
    batches = ", ".join(str(point.batch) for point in points)
    caption = f"Forecasts at batch {batches}, from the left. Under the slope, bandwidth bounds a phase."
    return LineChart(f"The roofline, in {shown.precision.upper()}", "FLOP/byte", "TFLOP/s", (guide, *curves), caption)


def _throughput(result: Llm, best: LlmPoint | None) -> LineChart:
    curves = []
    for colour, precision in enumerate(dict.fromkeys(point.precision for point in result.points)):
        points = [point for point in result.points if point.precision == precision]
        batches, speeds = tuple(point.batch for point in points), tuple(point.tokens_per_s for point in points)
        hover = tuple(f"batch {point.batch:,}" + (", no room" if point.fits is False else "") for point in points)
        curves.append(Curve(precision.upper(), batches, speeds, colour, hover=hover))
    if best:
        curves.append(Curve("The most that fits", (best.batch,), (best.tokens_per_s,), shown=Shown.CHOSEN))
    caption = "By the forecast, over all sequences. A batch shares one reading of the weights."
    return LineChart("Throughput while decoding", "batch", "tokens a second", tuple(curves), caption)


def _by_context(result: Llm, shown: LlmPoint) -> LineChart:
    curves = []
    for colour, point in enumerate(point for point in result.points if point.precision == shown.precision):
        contexts, times = zip(*point.token_ms_by_context)
        hover = tuple(f"{context:,} tokens" for context in contexts)
        curves.append(Curve(f"Batch {point.batch:,}", contexts, times, colour, hover=hover))
    title = f"A token as the context grows, {shown.precision.upper()}"
    return LineChart(title, "tokens", "ms", tuple(curves), "By the forecast. Each token reads the whole cache.")
