"""Measures the ceilings that this GPU really reaches, and writes them as a hardware file."""

import contextlib
import ctypes
import datetime
import statistics
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from roofline.errors import RooflineError
from roofline.ir import DTYPE_CODES
from roofline.layers.placement import Placement
from roofline.live.builder import BuildOptions, TensorRT
from roofline.live.cuda import Gpu
from roofline.live.device import identify
from roofline.live.progress import Progress
from roofline.live.timing import executing
from roofline.result.analysis import Attainable
from roofline.rewrite.convert import rewrite
from roofline.rewrite.load import open_model
from roofline.target.hardware import Hardware, HardwareSource, load_hardware
from roofline.terms import DType

_ARCHITECTURES = {(7, 5): "turing", (8, 0): "ampere", (8, 6): "ampere", (8, 7): "orin", (8, 9): "ada", (9, 0): "hopper"}
_FIRST_WITH = {"fp32": (0, 0), "fp16": (5, 3), "bf16": (8, 0), "int8": (6, 1), "fp8": (8, 9)}  # compute capability
_MATRIX_WARM_UP_S = 0.05
# Reads `count` 16-byte words `passes` times over, through L2 and past L1.
_KERNELS = b""".version 6.3
.target sm_50
.address_size 64
.visible .entry empty() { ret; }
.visible .entry sweep(.param .u64 data, .param .u32 count, .param .u32 passes) {
  .reg .pred p; .reg .b32 n, left, first, step, i, a, b, c, d, sum; .reg .b64 base, at;
  ld.param.u64 base, [data]; ld.param.u32 n, [count]; ld.param.u32 left, [passes];
  mov.u32 a, %ctaid.x; mov.u32 b, %ntid.x; mov.u32 c, %tid.x; mov.u32 d, %nctaid.x;
  mad.lo.u32 first, a, b, c; mul.lo.u32 step, b, d; mov.u32 sum, 0;
PASS: mov.u32 i, first;
WORD: mad.wide.u32 at, i, 16, base; ld.volatile.global.v4.u32 {a, b, c, d}, [at];
  xor.b32 sum, sum, a; xor.b32 sum, sum, b; xor.b32 sum, sum, c; xor.b32 sum, sum, d;
  add.u32 i, i, step; setp.lt.u32 p, i, n; @p bra WORD;
  sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra PASS;
  setp.eq.u32 p, sum, 0x5bd1e995; @p st.global.u32 [base], sum;
  ret;
}
\0"""


def probe(hw: HardwareSource | None = None, *, progress: Progress = lambda message: None) -> Hardware:
    """This GPU with its attainable ceilings. Its peaks are those of `hw`, or of the data sheet where we know it."""
    with Gpu() as gpu:
        tensorrt = TensorRT()
        progress("bandwidth and launch cost")
        attainable = replace(_memory_and_launch(gpu), tflops=_matrix_rates(tensorrt, gpu, progress))
        version = f"TensorRT{'-RTX' * tensorrt.rtx} {tensorrt.version}"
        source = {"attainable": f"`roofline hw probe` with {version}, {datetime.date.today()}"}
        try:
            known = identify(gpu.name, gpu.sms, gpu.memory_bytes) if hw is None else load_hardware(hw)
        except RooflineError:
            if hw is not None:
                raise
            known = _unlisted(gpu, attainable)
        return replace(_with_attainable(known, attainable), sources=known.sources | source)


def with_memory_and_launch(hardware: Hardware, gpu: Gpu) -> Hardware:
    """The part of a probe that needs no engine."""
    return _with_attainable(hardware, replace(_memory_and_launch(gpu), tflops=hardware.attainable.tflops))


def _with_attainable(hardware: Hardware, attainable: Attainable) -> Hardware:
    constants = replace(hardware.forecast, launch_us=attainable.launch_us or hardware.forecast.launch_us)
    return replace(hardware, attainable=attainable, forecast=constants)


def _unlisted(gpu: Gpu, attainable: Attainable) -> Hardware:
    """With no data sheet, the roofs are the measured rates."""
    peaks = {("tf32" if name == "fp32" else name): rate for name, rate in attainable.tflops.items()}
    lanes = 64 if gpu.capability <= (8, 0) else 128
    peaks["fp32"] = round(gpu.sms * lanes * 2 * gpu.attribute("CLOCK_RATE") / 1e9, 2)
    if gpu.capability < (8, 0):
        peaks.pop("tf32", None)
    return Hardware(
        name=gpu.name,
        bandwidth_gbs=attainable.bandwidth_gbs or 0,
        peak_tflops=peaks,
        architecture=_ARCHITECTURES.get(gpu.capability, "blackwell" if gpu.capability >= (10, 0) else "default"),
        sms=gpu.sms,
        clock_mhz=gpu.attribute("CLOCK_RATE") / 1000,
        l2_mib=gpu.attribute("L2_CACHE_SIZE") / 2**20,
        memory_gb=round(gpu.memory_bytes / 2**30),
        sources={"peak_tflops": "Measured, not the data sheet's. FP32: SMs x clock", "bandwidth_gbs": "Measured"},
    )


def _memory_and_launch(gpu: Gpu) -> Attainable:
    module = gpu.call("cuModuleLoadData", _KERNELS)
    empty, sweep = (gpu.call("cuModuleGetFunction", module, name) for name in (b"empty", b"sweep"))

    def median_ms(launch: Callable[[], object], seconds: float = 0.3) -> float:
        return statistics.median(gpu.times_ms(launch, seconds))

    size = min(2**30, gpu.memory_bytes // 16)
    with gpu.memory(size) as source, gpu.memory(size) as target:
        copy_ms = median_ms(lambda: gpu.call("cuMemcpyDtoDAsync", target, source, size, gpu.stream), 2.0)
        threads = gpu.sms * 1024
        words = max(gpu.attribute("L2_CACHE_SIZE") // 4 // 16 // threads, 1) * threads
        passes = 200
        arguments = (source, words, passes), (ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint32)
        l2_ms = median_ms(
            lambda: gpu.call("cuLaunchKernel", sweep, threads // 256, 1, 1, 256, 1, 1, 0, gpu.stream, arguments, 0)
        )

    def launch_many() -> None:
        for _ in range(1000):
            gpu.call("cuLaunchKernel", empty, 1, 1, 1, 32, 1, 1, 0, gpu.stream, 0, 0)

    with gpu.graph(launch_many) as launch:
        launch_us = median_ms(launch or launch_many)
    gpu.call("cuModuleUnload", module)
    return Attainable(
        bandwidth_gbs=round(2 * size / copy_ms / 1e6, 1),
        l2_bandwidth_gbs=round(16 * words * passes / l2_ms / 1e6, 1),
        launch_us=round(launch_us, 2),
    )


def _matrix_rates(tensorrt: TensorRT, gpu: Gpu, progress: Progress) -> dict[str, float]:
    rates = {}
    for precision in (name for name, first in _FIRST_WITH.items() if gpu.capability >= first):
        progress(f"matrix rate in {precision.upper()}")
        with contextlib.suppress(RooflineError):  # this TensorRT has no such kernel for this GPU
            rates[precision] = round(_matrix_rate(tensorrt, gpu, DType(precision)), 1)
    if not rates:
        raise tensorrt.failure("build a matrix product")
    return rates


def _matrix_rate(tensorrt: TensorRT, gpu: Gpu, precision: DType) -> float:
    """By the product's own row in the profile, which leaves out the conversions around it."""
    rows, columns, depth = 128 * gpu.sms, 2048, 4096  # whole waves of 128 x 256 tiles
    quantized = precision in ("int8", "fp8")
    floats = DType.FP16 if quantized else precision
    code = DTYPE_CODES[floats if tensorrt.typed else DType.FP32]
    generator, dtype = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(code)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"], "product")],
        "probe",
        [helper.make_tensor_value_info("x", code, (rows, depth))],
        [helper.make_tensor_value_info("y", code, (rows, columns))],
    )
    weight = (generator.standard_normal((depth, columns), np.float32) / depth**0.5).astype(dtype)
    graph.initializer.append(numpy_helper.from_array(weight, "w"))
    model = open_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8))
    if quantized:
        placement = Placement(precision, frozenset({("product", 0)}), {("product", 1): precision})
        model = rewrite(model, tensorrt.release, floats, placement)
    plan = tensorrt.build(model, BuildOptions(flags={floats.upper(), precision.upper()} - {"FP32"}))
    feeds = {"x": generator.standard_normal((rows, depth), np.float32).astype(dtype)}
    with executing(tensorrt, gpu, plan, feeds) as execution:
        execution.warm_up(_MATRIX_WARM_UP_S)
        milliseconds: float = max(row["medianMs"] for row in execution.profile()[1:])
    return 2 * rows * columns * depth / milliseconds / 1e9
