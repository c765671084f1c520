"""A 7B decoder's forecast against NVIDIA's measured kernels, with the plain roofline beside it.

    pip install pyarrow && pip install --no-deps --target DIR aiconfigurator-core==0.12.0
    python -m benches.llm_kernels DIR

The wheel (Apache-2.0) holds TensorRT-LLM's BF16 matrix products and attention, each timed alone. Both sides sum those
kernels over the whole model, and leave out its norms and activations. A product's N and K are interpolated between the
table's. Every product here has an N or a K of 4096, and attention has 32 heads: a fit must leave such rows out.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
from pyarrow import parquet

from roofline.cost.forecast import total_ms
from roofline.decoder.config import decoder_of_config
from roofline.decoder.server import Server
from roofline.target.target import load_target
from roofline.terms import Family, Precision

SYSTEMS = {"a100": ("a100_sxm", "1.0.0"), "l40s": ("l40s", "1.3.0rc20"), "h100": ("h100_sxm", "1.3.0rc20")}
_SEVEN_B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
DECODERS = {
    "Llama 2 7B": _SEVEN_B | {"model_type": "llama", "intermediate_size": 11008},
    "Mistral 7B": _SEVEN_B | {"model_type": "mistral", "intermediate_size": 14336, "sliding_window": None},
}
NARROW = {  # the table's names for them
    "a100": {Precision.INT8: "sq", Precision.INT4: "int4_wo"},
    "l40s": {Precision.FP8: "fp8"},
    "h100": {Precision.FP8: "fp8"},
}
PREFILLS = [(1, 128), (1, 512), (1, 2048), (1, 8192), (4, 1024), (8, 512)]  # the batch, and the prompt
DECODES = [(1, 512), (1, 4096), (8, 1024), (8, 4096), (32, 1024), (64, 2048)]  # the batch, and the context


def table(folder, device, name, **wanted):
    """The rows of `gemm`, `context_attention` or `generation_attention` that have these values. `latency` is in ms."""
    system, version = SYSTEMS[device]
    kind = "gemm" if name == "gemm" else "attention"
    path = Path(folder, "aiconfigurator_core/systems/data", system, kind, "trtllm", version, f"{name}_perf.parquet")
    return parquet.read_table(path, filters=[(key, "==", value) for key, value in wanted.items()] or None).to_pylist()


def held_out(row):
    """Whether this comparison may use the row."""
    return 4096 in (row["n"], row["k"]) if "n" in row else row["num_heads"] == 32


class Measured:
    def __init__(self, folder, device, dtype="bfloat16"):
        products = table(folder, device, "gemm", gemm_dtype=dtype)
        self.products = {(row["m"], row["n"], row["k"]): row["latency"] for row in products if held_out(row)}
        plain = {"num_heads": 32, "head_dim": 128, "window_size": 0}
        plain |= {"attn_dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
        self.attention = {
            (row["batch_size"], row["isl"], row["isl"] + row["step"], row["num_key_value_heads"]): row["latency"]
            for name in ("context_attention", "generation_attention")
            for row in table(folder, device, name, **plain)
        }

    def product_ms(self, m, n, k):
        if k == 4096:
            known = sorted((size[1], ms) for size, ms in self.products.items() if (size[0], size[2]) == (m, k))
        else:
            known = sorted((size[2], ms) for size, ms in self.products.items() if size[:2] == (m, n))
        return float(np.interp(n if k == 4096 else k, *zip(*known)))

    def step_ms(self, config, batch, new_tokens, context):
        """From the config alone, so that it shares nothing with the forecast."""
        width, wide = config["hidden_size"], config["intermediate_size"]
        kv_heads = 8 if config["model_type"] == "mistral" else 32
        matrices = [(width + 2 * kv_heads * 128, width), (width, width), (2 * wide, width), (width, wide)]
        block = sum(self.product_ms(batch * new_tokens, n, k) for n, k in matrices)
        block += self.attention[batch, new_tokens, context, kv_heads]
        return config["num_hidden_layers"] * block + self.product_ms(batch, config["vocab_size"], width)


def repeated_ms(server, batch, new_tokens, context):
    """The forecast if each kernel ran again and again on the same data, as in the tables, with some in L2."""
    layers = server.layers(server.variants(batch, new_tokens, context))
    timed = [layer for layer in layers if layer.family in (Family.MATMUL, Family.ATTENTION)]
    return sum(total_ms([layer], server.target) * server.step.times(layer.name) for layer in timed)


def compare(folder, device):
    """For each step: its phase, a label, and its measured, forecast, roofline and repeated times."""
    measured = Measured(folder, device)
    for name, config in DECODERS.items():
        server = Server(decoder_of_config(config), load_target(device), Precision.BF16)
        steps = [("prefill", batch, size, size, server.prefill(batch, size)) for batch, size in PREFILLS]
        steps += [("decode", batch, 1, size, server.decode(batch, size)) for batch, size in DECODES]
        for phase, batch, new_tokens, context, step in steps:
            layers = [layer for layer in step.layers if layer.family in (Family.MATMUL, Family.ATTENTION)]
            yield (
                phase,
                f"{name}, {batch} x {context}",
                measured.step_ms(config, batch, new_tokens, context),
                sum(layer.forecast_ms for layer in layers),
                sum(layer.roofline_ms for layer in layers),
                repeated_ms(server, batch, new_tokens, context),
            )


def gains(folder, device):
    """The speed-up of Mistral's block products over BF16, for one token and for 2,048: measured, then forecast."""
    decoder, target = decoder_of_config(DECODERS["Mistral 7B"]), load_target(device)
    matrices = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]

    def times(precision, dtype, rows):
        measured, step = Measured(folder, device, dtype), Server(decoder, target, precision).prefill(1, rows)
        products = [layer for layer in step.layers if layer.family == Family.MATMUL and layer.name != "head"]
        return sum(measured.product_ms(rows, n, k) for n, k in matrices), sum(layer.forecast_ms for layer in products)

    for precision, dtype in NARROW[device].items():
        for rows in (1, 2048):
            plain, narrow = times(Precision.BF16, "bfloat16", rows), times(precision, dtype, rows)
            yield precision, rows, plain[0] / narrow[0], plain[1] / narrow[1]


def main(folder):
    summary = []
    for device in SYSTEMS:
        rows = list(compare(folder, device))
        for phase, label, measured, forecast, roofline, _ in rows:
            errors = f"forecast {forecast / measured - 1:+6.1%}  roofline {roofline / measured - 1:+6.1%}"
            print(f"{device:5} {phase:8} {label:24} {measured:8.2f} ms  {errors}")
        for phase in ("prefill", "decode"):
            ours = [abs(row[3] / row[2] - 1) for row in rows if row[0] == phase]
            plain = [abs(row[4] / row[2] - 1) for row in rows if row[0] == phase]
            repeated = [abs(row[5] / row[2] - 1) for row in rows if row[0] == phase]
            summary.append(
                f"| {device.upper()} | {phase} | {statistics.median(ours):.1%} | {max(ours):.1%} "
                f"| {sum(error <= 0.1 for error in ours)} of {len(ours)} | {statistics.median(plain):.1%} "
                f"| {statistics.median(repeated):.1%} |"
            )
    print(
        "\n| GPU | Phase | Median error | Worst | Within 10% | Plain roofline's median error | Each kernel repeated |"
    )
    print("|---|---|---|---|---|---|---|", *summary, sep="\n")
    print("\n| GPU | Precision | Tokens | Measured gain | Forecast gain |\n|---|---|---|---|---|")
    for device in SYSTEMS:
        for precision, rows, measured, forecast in gains(folder, device):
            print(f"| {device.upper()} | {precision.upper()} | {rows:,} | {measured:.2f}x | {forecast:.2f}x |")


if __name__ == "__main__":
    main(sys.argv[1])
