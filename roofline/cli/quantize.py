from pathlib import Path
from typing import Annotated

import roofline
from roofline.cli import options as o
from roofline.cli.console import show
from roofline.cli.progress import logged_status

_PRESETS = "How images become inputs: imagenet, 0..1, 0..255, letterbox, bgr, or your function."
_TASKS = (
    "classification, multi-label, detection, segmentation, embeddings, language-model or tensors. "
    "By default, the outputs tell."
)


def quantize(
    model: o.ModelPath,
    output: Annotated[Path, o.option("-o", "--output", metavar="OUT.onnx", help="The model to write.")],
    hw: Annotated[str | None, o.option("--hw", metavar="NAME|FILE", help="The device to plan for.")] = None,
    samples: Annotated[
        Path | None, o.option("--samples", help="A .npz or .npy file, or a folder of those or of images.")
    ] = None,
    precision: Annotated[str, o.option("--precision", help="int8, fp8, or fp16 for no 8-bit layer.")] = "int8",
    labels: Annotated[
        Path | None, o.option("--labels", help="Class numbers, COCO JSON, or a folder of masks or of YOLO's boxes.")
    ] = None,
    validation: Annotated[
        Path | None, o.option("--validation", help="Separate samples, which certify the model.")
    ] = None,
    validation_labels: Annotated[Path | None, o.option("--validation-labels", help="Their labels.")] = None,
    preprocess: Annotated[str | None, o.option("--preprocess", metavar="NAME|FILE.py:FUNCTION", help=_PRESETS)] = None,
    task: Annotated[str | None, o.option("--task", metavar="NAME", help=_TASKS)] = None,
    metric: Annotated[
        str | None, o.option("--metric", metavar="FILE.py:FUNCTION", help="Judge by your own function.")
    ] = None,
    tolerance: Annotated[str, o.option("--tolerance", help="The accuracy that may be lost.")] = "1%",
    method: Annotated[
        str | None, o.option("--method", "--calibration", help="sensitivity, minmax, entropy or percentile.")
    ] = None,
    percentile: Annotated[float | None, o.option("--percentile", help="For that method: 99.99 by default.")] = None,
    no_repair: Annotated[
        bool, o.option("--no-repair", help="Neither rescale channels nor round weights to cancel errors.")
    ] = False,
    cache: Annotated[
        Path | None, o.option("--cache", help="A calibration cache: read if it exists, else written.")
    ] = None,
    trt_cache: Annotated[
        Path | None, o.option("--trt-cache", help="Also write the scales in TensorRT's format.")
    ] = None,
    image_size: Annotated[
        str | None, o.option("--image-size", metavar="WxH", help="Where the model leaves it open.")
    ] = None,
    mean: Annotated[str | None, o.option("--mean", help="Of each channel, on a scale of 0 to 1.")] = None,
    std: Annotated[str | None, o.option("--std", help="Each channel's deviation.")] = None,
    clip_softmax: Annotated[
        float | None, o.option("--clip-softmax", help="Cap Softmax inputs. Changes results.")
    ] = None,
    exclude_list: Annotated[
        Path | None, o.option("--exclude-list", help="Write the unquantized nodes, for ModelOpt.")
    ] = None,
    io: o.Io = None,
    measure: Annotated[
        bool, o.option("--measure", help="Build the plan, its rivals and FP16 on this GPU, and keep the fastest.")
    ] = False,
    time_budget: Annotated[
        str | None, o.option("--time-budget", metavar="90s|10min", help="For --measure, after FP16: 4min by default.")
    ] = None,
    optimization_level: o.OptimizationLevel = None,
    tensorrt: Annotated[
        str | None,
        o.option("--tensorrt", help="8, 8.6, 10, 10.3, 11 or rtx. By default 10, or with --measure this machine's."),
    ] = None,
    batch: o.Batch = None,
    shape: o.Shape = None,
    dim: o.Dim = None,
    value: o.Value = None,
    min_shape: o.MinShape = None,
    opt_shape: o.OptShape = None,
    max_shape: o.MaxShape = None,
    pin: o.Pin = None,
    top: o.Top = 5,
    json: o.Json = None,
    html: o.Html = None,
) -> None:
    """Write the model with the plan's INT8 or FP8 and safe FP16, and check its accuracy. Only --measure needs a GPU."""
    sides = o.integers(image_size.lower().replace("x", ","), "--image-size") if image_size else None
    with logged_status() as progress:
        result = roofline.quantize(
            model,
            output,
            hw=hw,
            samples=samples,
            precision=precision.lower(),
            labels=labels,
            validation=validation,
            validation_labels=validation_labels,
            preprocess=preprocess,
            task=task,
            metric=metric,
            tolerance=o.share(tolerance, "--tolerance"),
            method=method,
            percentile=percentile,
            repair=not no_repair,
            cache=cache,
            trt_cache=trt_cache,
            image_size=(sides[0], sides[-1]) if sides else None,
            mean=[o.number(word, "--mean") for word in mean.split(",")] if mean else None,
            std=[o.number(word, "--std") for word in std.split(",")] if std else None,
            clip_softmax=clip_softmax,
            exclude_list=exclude_list,
            io=io,
            measure=measure,
            time_budget_s=o.seconds(time_budget, "--time-budget"),
            optimization_level=optimization_level,
            tensorrt=tensorrt,
            batch=batch,
            **o.pins(shape, dim, value),
            ranges=o.ranges(min_shape, opt_shape, max_shape),
            pin=o.pinned(pin),
            progress=progress,
        )
    show(result, top, json=json, html=html)
