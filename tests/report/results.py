"""One result of each command."""

import functools

import roofline
from benches.recordings import counted
from roofline.result.quantized import Accuracy, Ending, Measure, Measurement, Origin, Quantized, TimedEngine, Tradeoff
from tests.models import EFFICIENTNET, RESNET50, ROOT


def _measured(name):
    engine = counted("h100")[name]
    return roofline.analyze(engine.model, "h100", profile=engine.folder)


def _llm():
    return roofline.llm(ROOT / "examples/llama-3.1-8b.json", "l4", prompt=1024, generate=256, batch=[1, 8, 64])


def _engine(origin, layers, ms, **more):
    return TimedEngine(
        origin=origin,
        quantized_layers=layers,
        forecast_ms=2 - layers / 38,
        measured_ms=ms,
        build_s=40,
        loss=None,
        **more,
    )


def _quantized():
    measure = Measure(name="top-1 accuracy", loss=0.005, low=0.002, high=0.009)
    accuracy = Accuracy(
        samples=500, loss=0.005, measure=measure.name, measures=(measure,), cosine=0.999, largest_error=0.3
    )
    layers = [f"/backbone/stages.{i}/blocks.0/depthwise_convolution/Conv" for i in range(30)]
    return Quantized(
        verdict=("Wrote net.int8.onnx with 29 layers in INT8.",),
        model="net.onnx",
        output="net.int8.onnx",
        hardware="T4",
        precision="int8",
        forecast_ms=1.234,
        fp16_forecast_ms=2.0,
        int8_layers=tuple(layers[1:]),
        moved_back=(layers[0],),
        sensitivity={name: 0.02 / (1 + place) ** 2 for place, name in enumerate(layers)},
        tradeoffs=(
            Tradeoff(int8_layers=30, forecast_ms=1.18, loss=0.024),
            Tradeoff(int8_layers=29, forecast_ms=1.234, loss=0.004, written=True),
        ),
        accuracy=accuracy,
        measurement=Measurement(
            gpu="T4",
            tensorrt="10.3",
            engine_file=None,
            measured_ms=1.317,
            baseline_ms=2.104,
            simulated=accuracy,
            engines=(
                _engine(Origin.BASELINE, 0, 2.104),
                _engine(Origin.PLAN, 29, 1.317, written=True),
                _engine(Origin.RIVAL, 30, None, failure="out of memory"),
            ),
            ending=Ending.COMPLETE,
        ),
        tolerance=0.01,
        trtexec="trtexec --onnx=net.int8.onnx --stronglyTyped",
    )


_MAKERS = {
    "forecast": lambda: roofline.analyze(EFFICIENTNET, "orin", batch=8),
    "measured": lambda: _measured("mobilenet_v2-int8-b64"),
    "sweep": lambda: roofline.sweep(RESNET50, "t4,orin", batch=[1, 8, 32], latency_budget_ms=10),
    "size": lambda: roofline.size(RESNET50, fps=30, streams=40),
    "diff": lambda: roofline.diff(*(_measured(f"vit_base_patch16_224-fp16-b32{end}") for end in ("", "-rtx"))),
    "llm": _llm,
    "quantize": _quantized,
}
PAGES = list(_MAKERS)


@functools.cache
def result_of(page):
    return _MAKERS[page]()
