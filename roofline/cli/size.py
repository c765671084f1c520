from pathlib import Path
from typing import Annotated

import roofline
from roofline.cli import options as o
from roofline.cli.console import show
from roofline.errors import RooflineError

_COUNTS = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def size(
    fps: Annotated[list[str], o.option("--fps", metavar="N,...", help="Frames a second of a stream, for each model.")],
    models: Annotated[list[Path] | None, o.argument("[MODEL.onnx]...")] = None,
    streams: Annotated[
        list[str] | None, o.option("--streams", "--cameras", metavar="N,...", help="How many run at that rate.")
    ] = None,
    utilization: Annotated[str, o.option("--utilization", help="The share of the peak to count on.")] = "100%",
    params: Annotated[str | None, o.option("--params", help="Parameters, such as 1e9 or 300M.")] = None,
    tokens: Annotated[str | None, o.option("--tokens", help="Tokens a frame.")] = None,
    resolution: Annotated[
        str | None, o.option("--resolution", metavar="WxH", help="Gives the tokens, with --patch.")
    ] = None,
    patch: Annotated[int, o.option("--patch", "--patch-size", help="A patch's side, in pixels.")] = 16,
    layers: Annotated[int | None, o.option("--layers", help="Transformer layers.")] = None,
    width: Annotated[int | None, o.option("--width", "--hidden", help="The hidden width.")] = None,
    precision: Annotated[str, o.option("--precision", help="int8, fp8, fp16, bf16 or fp32.")] = "int8",
    hw: Annotated[
        list[str] | None, o.option("--hw", metavar="NAME,...", help="The devices to judge; all by default.")
    ] = None,
    batch: Annotated[
        list[str] | None, o.option("--batch", metavar="N,...", help="The frames that run at once.")
    ] = None,
    shape: o.Shape = None,
    dim: o.Dim = None,
    value: o.Value = None,
    tensorrt: o.TensorRT = "10",
    json: o.Json = None,
    html: o.Html = None,
) -> None:
    """Say what hardware a frame rate needs, from models that share one GPU, or from a size alone."""
    sides = o.integers(resolution.lower().replace("x", ","), "--resolution") if resolution else None
    if sides and len(sides) > 2:
        raise RooflineError("--resolution takes one side, or WIDTHxHEIGHT.")
    result = roofline.size(
        models,
        fps=[o.number(rate, "--fps") for rate in o.listed(fps)],
        streams=o.integers(",".join(streams), "--streams") if streams else 1,
        utilization=o.share(utilization, "--utilization", whole=True),
        params=None if params is None else round(o.number(params.replace(",", ""), "--params", _COUNTS)),
        tokens=None if tokens is None else round(o.number(tokens.replace(",", ""), "--tokens", _COUNTS)),
        resolution=(sides[0], sides[-1]) if sides else None,
        patch=patch,
        layers=layers,
        width=width,
        precision=precision,
        hw=o.listed(hw) or None,
        batch=o.integers(",".join(batch), "--batch") if batch else None,
        **o.pins(shape, dim, value),
        tensorrt=tensorrt,
    )
    show(result, json=json, html=html)
