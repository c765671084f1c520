"""The result of `quantize`, as a document."""

from collections.abc import Sequence

from roofline.report.document import Bars, Document, Mark, Span, Table
from roofline.result.quantized import Quantized
from roofline.terms import DType
from roofline.units import counted, duration, figure, rough, rough_duration, rough_margin


def quantized_document(result: Quantized) -> Document:
    guards = [
        f"{_staying(guard.nodes)}: {guard.reason}."
        + ("" if guard.cost_ms is None else f" That costs a forecast {rough_duration(guard.cost_ms)}.")
        for guard in result.guards
    ]
    return Document(
        title=_title(result),
        facts=_facts(result),
        verdict=[*result.verdict, *guards],
        tables=[
            *_engines(result),
            _tradeoffs(result),
            *_accuracy_tables(result),
            *_layer_tables(result),
            _softmax_table(result),
        ],
        notes=result.notes,
        command=result.trtexec,
    )


def _staying(nodes: tuple[str, ...]) -> str:
    if len(nodes) == 1:
        return f"1 node stays in FP32, {nodes[0]}"
    return f"{counted(len(nodes), 'node')} stay in FP32, such as {nodes[0]}"


def _title(result: Quantized) -> str:
    source = f"{result.model} to " if result.model else ""
    return source + result.output + (f", for {result.hardware}" if result.hardware else "")


def _facts(result: Quantized) -> list[str]:
    facts = []
    if counts := result.sample_counts:
        picking = f", {counts.picking:,} to pick the plan" if counts.picking and result.tradeoffs else ""
        facts.append(f"Samples: {counts.calibrating:,} to calibrate{picking}, {counts.certifying:,} to certify")
    if result.retyped:
        name, dtype = next(iter(result.retyped.items()))
        others = f" and {len(result.retyped) - 1:,} more" if len(result.retyped) > 1 else ""
        facts.append(f"Inputs and outputs that are now {dtype.upper()}: {name}{others}")
    return facts


def _planned_type(result: Quantized) -> str:
    return (result.planned_type or DType.INT8).upper()


def _against_tolerance(losses: Sequence[tuple[float, float, float | None]], tolerance: float) -> Bars:
    """Each loss is a bar's two ends, and a point on it. One far past the tolerance runs off the end."""
    reach = min(max([1.25 * tolerance, *(high for _, high, _ in losses)]), 5 * tolerance) or 1

    def place(loss: float) -> float:
        return min(max(loss / reach, 0), 1)

    spans = [Span(place(low), place(high), None if point is None else place(point)) for low, high, point in losses]
    return Bars("Against the tolerance", spans, place(tolerance))


def _tradeoffs(result: Quantized) -> Table:
    plans = result.tradeoffs
    written = {row: Mark.CHOSEN for row, plan in enumerate(plans) if plan.written}
    fastest_ms = min((plan.forecast_ms for plan in plans), default=0)
    rows = [
        [
            f"{counted(plan.quantized_layers, 'layer')} in {_planned_type(result)}",
            rough_duration(plan.forecast_ms),
            rough_margin(plan.forecast_ms / fastest_ms - 1) if plan.forecast_ms > fastest_ms > 0 else "-",
            f"{plan.loss:.2%}",
        ]
        for plan in plans
    ]
    return Table(
        "Speed against accuracy",
        ["Plan", ">Forecast", ">Slower by", ">Loss"],
        rows,
        marks=written,
        chosen_as="written",
        meanings={
            "Forecast": "the latency",
            "Slower by": "than the fastest here",
            "Loss": "on the samples that pick the plan, not those that certify it",
        },
        legend="Each row is a plan that was tried." + (" The marked one was written." if written else ""),
        bars=_against_tolerance([(0, plan.loss, None) for plan in plans], result.tolerance),
    )


def _engines(result: Quantized) -> list[Table]:
    if result.measurement is None:
        return []
    engines = result.measurement.engines
    rows = [
        [
            engine.origin,
            f"{engine.quantized_layers:,}",
            "-" if engine.forecast_ms is None else rough_duration(engine.forecast_ms),
            "failed" if engine.measured_ms is None else duration(engine.measured_ms),
            "-" if engine.loss is None else f"{engine.loss:.2%}",
            "-" if engine.build_s is None else f"{engine.build_s:,.0f} s",
        ]
        for engine in engines
    ]
    marks = {row: Mark.WORSE for row, engine in enumerate(engines) if engine.failure}
    failures = dict.fromkeys(
        f"The {engine.origin} failed: {engine.failure.rstrip('.')}." for engine in engines if engine.failure
    )
    table = Table(
        f"Engines timed on {result.measurement.gpu}, with TensorRT {result.measurement.tensorrt}",
        ["Engine", f">{_planned_type(result)} layers", ">Forecast", ">Measured", ">Loss", ">Build"],
        rows,
        marks=marks | {row: Mark.CHOSEN for row, engine in enumerate(engines) if engine.written},
        chosen_as="written",
        meanings={
            "Engine": "the baseline is FP16, a corrected plan or a rival comes from the times before it, "
            "and a rebuild is the winner with its kernels picked afresh",
            "Loss": "on the samples that pick the plan, judged only for the fastest so far",
        },
        legend=" ".join(failures),
    )
    return [table]


def _layer_tables(result: Quantized) -> list[Table]:
    name, quantized = _planned_type(result), set(result.quantized_layers)
    moved = [[layer, _estimated_loss(result, layer), "accuracy"] for layer in result.moved_back]
    moved += [[layer, "", "unlike ranges"] for layer in result.unlike_ranges]
    sensitive = [[layer, _estimated_loss(result, layer)] for layer in result.sensitivity if layer in quantized]
    meanings = {"Estimated loss": f"its part of the fastest plan's loss, when it is in {name}"}
    unlike = "Unlike ranges: very different values would share one scale." if result.unlike_ranges else ""
    return [
        Table(
            "Moved back to FP16",
            ["Layer", ">Estimated loss", "For"],
            moved,
            ranked=True,
            meanings=meanings,
            legend=unlike,
        ),
        Table(f"Most sensitive {name} layers", ["Layer", ">Estimated loss"], sensitive, ranked=True, meanings=meanings),
    ]


def _softmax_table(result: Quantized) -> Table:
    softmaxes = [
        [s.node, "masked" if s.low is None else figure(s.low), figure(s.high), "yes" if s.safe else "no: kept in FP32"]
        for s in sorted(result.softmax_ranges, key=lambda s: (s.safe, -s.high))
    ]
    return Table(
        "Softmax inputs; FP16 is safe within ±512",
        ["Node", ">Lowest", ">Highest", "Safe"],
        softmaxes,
        True,
        legend="The range of each one's scores, over the samples.",
    )


def _estimated_loss(result: Quantized, layer: str) -> str:
    return f"{rough(100 * result.sensitivity[layer])}%" if layer in result.sensitivity else ""


def _accuracy_tables(result: Quantized) -> list[Table]:
    found = result.accuracy
    if found is None:
        return []
    measures = sorted(found.measures, key=lambda measure: (measure.name != found.measure, -measure.loss))
    losses = Table(
        f"Losses against FP32, at a tolerance of {result.tolerance:.2%}",
        ["In", ">Loss", ">95% interval"],
        [[each.name, f"{each.loss:.2%}", f"{each.low:.2%} to {each.high:.2%}"] for each in measures],
        ranked=True,
        legend="On the samples that certify the model. The headline has the worst loss here, and the highest "
        "top of any interval.",
        bars=_against_tolerance([(each.low, each.high, each.loss) for each in measures], result.tolerance),
    )
    values = [["Cosine", f"{found.cosine:.5f}"], ["Largest error", f"{found.largest_error:.3g}"]]
    if found.top1_agreement is not None:
        values.append(["Top-1 agreement", f"{found.top1_agreement:.1%}"])
    for measure in found.measures:
        if measure.value is not None:
            name, form = ("Accuracy", ".1%") if found.accuracy is not None else (measure.name, ".4g")
            values += [[name, f"{measure.value:{form}}"], [f"{name} in FP32", f"{measure.fp32_value:{form}}"]]
    meanings = {"Cosine": "1 where the outputs point the same way", "Largest error": "of any one value"}
    if found.top1_agreement is not None:
        meanings["Top-1 agreement"] = "how often both pick the same class"
    return [losses, Table("Outputs against FP32's", ["Measure", ">Value"], values, meanings=meanings)]
