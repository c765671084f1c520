import sys
from pathlib import Path
from typing import Annotated

import roofline
from roofline.cli import options as o
from roofline.cli.console import show, show_command
from roofline.errors import RooflineError


def analyze(
    hw: o.Hw,
    model: Annotated[Path | None, o.argument("[MODEL.onnx]")] = None,
    precision: o.Precision = None,
    batch: o.Batch = None,
    shape: o.Shape = None,
    dim: o.Dim = None,
    value: o.Value = None,
    min_shape: o.MinShape = None,
    opt_shape: o.OptShape = None,
    max_shape: o.MaxShape = None,
    pin: o.Pin = None,
    io: o.Io = None,
    no_fusion: Annotated[bool, o.option("--no-fusion", help="Show each node as a layer of its own.")] = False,
    profile: Annotated[
        Path | None, o.option("--profile", help="trtexec's profile or log, or `measure`'s folder.")
    ] = None,
    layers: Annotated[Path | None, o.option("--layers", help="trtexec's --exportLayerInfo file.")] = None,
    log: Annotated[Path | None, o.option("--log", help="trtexec's log, for the end-to-end latency.")] = None,
    trace: Annotated[
        Path | None, o.option("--trace", help="Nsight Systems' kernel CSV. --trtexec prints its command.")
    ] = None,
    counters: Annotated[Path | None, o.option("--counters", help="Nsight Compute's CSV. Likewise.")] = None,
    latency: Annotated[str | None, o.option("--latency", metavar="MS", help="That latency, in place of a log.")] = None,
    measured_on: Annotated[
        str | None, o.option("--measured-on", help="The profile's device, if it is not --hw.")
    ] = None,
    trtexec: Annotated[
        bool, o.option("--trtexec", help="Print only the trtexec command that makes those files.")
    ] = False,
    tensorrt: Annotated[
        str | None, o.option("--tensorrt", help="8, 8.6, 10, 10.3, 11 or rtx. By default the recording's, or 10.")
    ] = None,
    latency_budget: Annotated[
        str | None, o.option("--latency-budget", metavar="MS", help="Exit 1 if the recommended run takes longer.")
    ] = None,
    top: o.Top = 3,
    json: o.Json = None,
    csv: o.Csv = None,
    html: o.Html = None,
    plot: o.Plot = None,
) -> None:
    """Find what limits a model on a device, and which precision to use. Needs no GPU."""
    if trtexec and model is None:
        raise RooflineError("--trtexec needs the ONNX model.")
    budget_ms = o.milliseconds(latency_budget, "--latency-budget")
    if budget_ms is not None and budget_ms <= 0:
        raise RooflineError("--latency-budget must be above 0.")
    result = roofline.analyze(
        model,
        hw,
        precision=o.listed(precision),
        batch=batch,
        **o.pins(shape, dim, value),
        ranges=o.ranges(min_shape, opt_shape, max_shape),
        pin=o.pinned(pin),
        io=io,
        fusion=not no_fusion,
        profile=profile,
        layers=layers,
        log=log,
        trace=trace,
        counters=counters,
        latency_ms=o.milliseconds(latency, "--latency"),
        measured_on=measured_on,
        trtexec=trtexec,
        tensorrt=tensorrt,
    )
    if trtexec:
        show_command(result, json=json, csv=csv, html=html, plot=plot)
    else:
        show(result, top, json=json, csv=csv, html=html, plot=plot)
    if budget_ms is not None:
        from roofline.studies.shipped import check_budget

        print(check_budget(result, budget_ms), file=sys.stderr)
