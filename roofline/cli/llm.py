from pathlib import Path
from typing import Annotated

import roofline
from roofline.cli import options as o
from roofline.cli.console import show


def llm(
    model: Annotated[Path, o.argument("MODEL")],
    hw: o.Hw,
    prompt: Annotated[int, o.option("--prompt", metavar="N", help="The tokens of each prompt.")],
    generate: Annotated[int, o.option("--generate", metavar="N", help="The tokens of each answer.")],
    batch: Annotated[
        list[str] | None, o.option("--batch", metavar="1,8", help="Sequences at once; 1, 8 and 32 by default.")
    ] = None,
    precision: Annotated[
        list[str] | None, o.option("--precision", help="Any of fp16,bf16,fp32,int8,fp8,int4; the model's by default.")
    ] = None,
    kv_precision: Annotated[
        str | None, o.option("--kv-precision", help="The cache's type: fp16, bf16, fp32, int8 or fp8.")
    ] = None,
    tensorrt: o.TensorRT = "10",
    top: o.Top = 5,
    json: o.Json = None,
    html: o.Html = None,
    plot: o.Plot = None,
) -> None:
    """Forecast a language model's time to each token, and what fits in memory, on one GPU.

    MODEL is a Hugging Face config.json, or an ONNX export with a KV cache.
    """
    result = roofline.llm(
        model,
        hw,
        prompt=prompt,
        generate=generate,
        batch=o.integers(",".join(batch), "--batch") if batch else None,
        precision=o.listed(precision),
        kv_precision=kv_precision,
        tensorrt=tensorrt,
    )
    show(result, top, json=json, html=html, plot=plot)
