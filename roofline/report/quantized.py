"""The result of `quantize`, as a document."""

from roofline.report.document import Document, Mark, Table
from roofline.result.quantized import Quantized
from roofline.units import counted, figure, rough_duration


def quantized_document(result: Quantized) -> Document:
    guards = [
        f"{_staying(guard.nodes)}: {guard.reason}."
        + ("" if guard.cost_ms is None else f" That costs a forecast {rough_duration(guard.cost_ms)}.")
        for guard in result.guards
    ]
    return Document(
        title=result.output,
        facts=_facts(result),
        verdict=[*result.verdict, *guards],
        tables=[*_accuracy_tables(result), *_plan_tables(result), _softmax_table(result)],
        notes=result.notes,
        command=result.trtexec,
    )


def _staying(nodes: tuple[str, ...]) -> str:
    if len(nodes) == 1:
        return f"1 node stays in FP32, {nodes[0]}"
    return f"{counted(len(nodes), 'node')} stay in FP32, such as {nodes[0]}"


def _facts(result: Quantized) -> list[str]:
    facts = []
    if result.model:
        facts.append(f"From {result.model}" + (f", for {result.hardware}" if result.hardware else ""))
    if counts := result.sample_counts:
        picking = f", {counts.picking:,} to pick the plan" if counts.picking and result.int8_layers else ""
        facts.append(f"Samples: {counts.calibrating:,} to calibrate{picking}, {counts.certifying:,} to certify")
    return facts


def _plan_tables(result: Quantized) -> list[Table]:
    tried = [[str(plan.int8_layers), rough_duration(plan.forecast_ms), f"{plan.loss:.2%}"] for plan in result.tradeoffs]
    written = {row: Mark.CHOSEN for row, plan in enumerate(result.tradeoffs) if plan.written}
    legend = "The losses are on the samples that pick the plan." + (" The marked plan was written." if written else "")
    moved = [[name, _alone(result, name), "accuracy"] for name in result.moved_back]
    moved += [[name, "", "unlike ranges"] for name in result.unlike_ranges]
    int8 = set(result.int8_layers)
    sensitive = [[name, _alone(result, name)] for name in result.sensitivity if name in int8]
    return [
        Table("Speed against accuracy", [">INT8 layers", ">Forecast", ">Loss"], tried, marks=written, legend=legend),
        Table("Moved back to FP16", ["Layer", ">Loss alone", "For"], moved, ranked=True),
        Table("Most sensitive INT8 layers", ["Layer", ">Loss alone"], sensitive, ranked=True),
    ]


def _softmax_table(result: Quantized) -> Table:
    softmaxes = [
        [s.node, "masked" if s.low is None else figure(s.low), figure(s.high), "yes" if s.safe else "no: kept in FP32"]
        for s in sorted(result.softmax_ranges, key=lambda s: (s.safe, -s.high))
    ]
    return Table("Softmax inputs; FP16 is safe within ±512", ["Node", ">Lowest", ">Highest", "Safe"], softmaxes, True)


def _alone(result: Quantized, layer: str) -> str:
    return f"{result.sensitivity[layer]:.3%}" if layer in result.sensitivity else ""


def _accuracy_tables(result: Quantized) -> list[Table]:
    found = result.accuracy
    if found is None:
        return []
    losses = [
        [measure.name, f"{measure.loss:.2%}", f"{measure.low:.2%} to {measure.high:.2%}"]
        for measure in sorted(found.measures, key=lambda measure: (measure.name != found.measure, -measure.loss))
    ]
    values = [["Cosine", f"{found.cosine:.5f}"], ["Largest error", f"{found.largest_error:.3g}"]]
    if found.top1_agreement is not None:
        values.append(["Top-1 agreement", f"{found.top1_agreement:.1%}"])
    for measure in found.measures:
        if measure.value is not None:
            name, form = ("Accuracy", ".1%") if found.accuracy is not None else (measure.name, ".4g")
            values += [[name, f"{measure.value:{form}}"], ["FP32's", f"{measure.fp32_value:{form}}"]]
    return [
        Table(f"Losses, at a tolerance of {result.tolerance:.2%}", ["In", ">Loss", ">95% interval"], losses, True),
        Table("Against FP32", ["", ">Value"], values),
    ]
