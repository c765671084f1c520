"""Fits the forecast's constants to a language-model server's kernels, and writes hardware/serving/.

    python -m benches.fit_serving DIR

DIR is as for benches/llm_kernels.py, whose rows are left out here. So are rows that the tables' own method spoils: it
repeats a kernel on the same data, so weights or a cache of under twice the L2's size come partly from L2.
"""

import random
import sys
from dataclasses import replace

import numpy as np

from benches.llm_kernels import NARROW, SYSTEMS, held_out, table
from roofline.cost.traffic import dram_bytes_alone, stored_bytes
from roofline.decoder.architecture import Attention, Block, Decoder
from roofline.decoder.server import Server
from roofline.fitting.fit import OF_HOPPER, Timing, fit, forecasts
from roofline.ir import size_in_bytes
from roofline.layers.layer import Layer
from roofline.opspec import Product
from roofline.result.analysis import Operand
from roofline.target.constants import Constants
from roofline.target.hardware import FOLDER
from roofline.target.target import load_target
from roofline.terms import DType, Family, Precision, Role

# The rest keep their architecture's. The tables have no light kernels to show the launch, so it is the H100's.
FITTED = (
    "latency_us ramp_us pipeline_us split_us matmul attention softmax tile_depth step_ns key_ns "
    "loading sm_loading contracting dram"
).split()
START = replace(Constants(), launch_us=0.79, off_line=1.0, requantizing=1.0, key_ns=1.0, vector=1.0)
KEPT = ("launch_us", "scaling_us", "off_line", "requantizing", "vector", *OF_HOPPER)
PULL = 0.05
ROWS = 400  # of each kind, at most
_ROWS_OF_A_STEP = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def products(folder, device, hardware, dtype, name, stored=None):
    stored = stored or dtype
    for row in table(folder, device, "gemm", gemm_dtype=name):
        m, n, k = row["m"], row["n"], row["k"]
        cold = size_in_bytes(n * k, stored) >= 2 * hardware.l2_mib * 2**20 or m >= 1024
        large = cold and 2048 <= min(n, k) <= 16384
        small = 512 <= min(n, k) <= max(n, k) <= 1536  # its fixed cost is most of its time, wherever its weights are
        if (large or small) and not held_out(row) and m in _ROWS_OF_A_STEP:
            shapes = {Role.INPUT: ((m, k), dtype), Role.WEIGHT: ((k, n), stored), Role.OUTPUT: ((m, n), DType.BF16)}
            operands = [Operand(r, r, s, t, size_in_bytes(s[0] * s[1], t)) for r, (s, t) in shapes.items()]
            layer = Layer(name, Family.MATMUL, dtype, tuple(operands), macs=m * n * k, products=(Product(m, n, k),))
            yield layer, row["latency"]


def attentions(folder, device, target, name):
    plain = {"head_dim": 128, "window_size": 0, "attn_dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
    rows = []
    for row in table(folder, device, name, **plain):
        context = row["isl"] + row["step"]
        cache = 4 * row["batch_size"] * row["num_key_value_heads"] * context * 128
        cold = cache >= 2 * target.hardware.l2_mib * 2**20
        possible = cache / row["latency"] / 1e6 <= target.hardware.bandwidth_gbs  # some of the A100's rows are not
        usual = not held_out(row) and row["num_heads"] >= 16 and context >= 512
        if usual and possible and (cold or row["isl"] > 1):
            rows.append(row)
    for row in sample(rows):
        attention = Attention(heads=row["num_heads"], kv_heads=row["num_key_value_heads"], head_size=128)
        server = Server(Decoder(name="", width=64, blocks=(Block(attention=attention),)), target, Precision.BF16)
        layers = server.layers(server.variants(row["batch_size"], row["isl"], row["isl"] + row["step"]))
        yield next(layer for layer in layers if layer.family == Family.ATTENTION), row["latency"]


def sample(rows):
    rows = list(rows)
    return random.Random(0).sample(rows, min(ROWS, len(rows)))


def timings_of(rows, target):
    return [Timing(target, [(x, dram_bytes_alone(x, target, stored_bytes(x)))], ms, 1.0) for x, ms in rows]


def main(folder):
    shares = {}  # of `matmul`. Only the A100, which comes first, has tables of INT8 and INT4
    for device in SYSTEMS:
        target = load_target(device)
        rows = sample(products(folder, device, target.hardware, DType.BF16, "bfloat16"))
        for name in ("context_attention", "generation_attention"):
            rows += attentions(folder, device, target, name)
        timings = timings_of(rows, target)
        # Hopper's kernels load each tile for two SMs at once.
        start = replace(START, loading=2, sm_loading=3) if target.hardware.architecture == "hopper" else START
        constants = fit(timings, start, FITTED, PULL)
        ratios = [timing.ms for timing in timings] / forecasts(timings, constants)
        for precision in {Precision.INT8, Precision.FP8} & set(NARROW[device]):
            narrow = sample(products(folder, device, target.hardware, DType(precision), NARROW[device][precision]))
            name = f"matmul_{precision}"
            found = fit(timings_of(narrow, target), constants, [name, "scaling_us"], PULL)
            shares[name], constants = (
                getattr(found, name) / found.matmul,
                replace(constants, scaling_us=found.scaling_us),
            )
        if name := NARROW[device].get(Precision.INT4):
            narrow = sample(products(folder, device, target.hardware, DType.BF16, name, DType.INT4))
            widening = fit(timings_of(narrow, target), constants, ["widening"], PULL).widening
        values = {name: getattr(constants, name) for name in (*FITTED, *KEPT)}
        values |= {name: share * constants.matmul for name, share in shares.items()}
        values["widening"] = widening
        values["low"], values["high"] = np.quantile(ratios, (0.1, 0.9))
        values["launch_low"], values["launch_high"] = values["low"], values["high"]
        lines = [
            f"# Fitted by benches/fit_serving.py to {len(rows):,} of TensorRT-LLM's kernels on the {device.upper()}, "
            f"with a median error of {np.median(np.abs(1 / ratios - 1)):.0%}.",
            "# The timings are NVIDIA's, from aiconfigurator-core 0.12.0.",
            "# INT8's share of `matmul`, and `widening`, are the A100's.",
            *(f"{key} = {value:.3g}" for key, value in values.items()),
        ]
        (FOLDER / "serving" / f"{device}.toml").write_text("\n".join(lines) + "\n")
        print(*lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
