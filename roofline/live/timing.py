"""Times a built engine: end to end without the profiler, then layer by layer."""

import contextlib
import hashlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from roofline.ir import Array
from roofline.live.builder import TensorRT, subclass
from roofline.live.cuda import Gpu

_WARM_UP_S = 0.4
_JETSON_WARM_UP_S = 1.0  # a cold one takes about this long to reach its clocks
TIMED_S = 0.5
_PROFILED_RUNS = 40


@dataclass(frozen=True)
class Latency:
    stream_ms: float
    graph_ms: float | None  # None where the engine cannot be captured, as with data-dependent shapes

    @property
    def ms(self) -> float:
        return self.graph_ms or self.stream_ms


class Execution:
    """An engine with its inputs in place."""

    def __init__(self, tensorrt: TensorRT, gpu: Gpu, engine: Any, context: Any) -> None:
        self.tensorrt, self.gpu, self.engine, self.context = tensorrt, gpu, engine, context

    def enqueue(self) -> bool:
        return bool(self.context.execute_async_v3(int(self.gpu.stream)))

    def warm_up(self, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = _JETSON_WARM_UP_S if self.gpu.integrated else _WARM_UP_S
        self.run()  # the first run may compile kernels
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.run()

    def run(self) -> None:
        if not self.enqueue():
            raise self.tensorrt.failure("run the engine")
        self.gpu.synchronize()

    def latency(self, seconds: float = TIMED_S) -> Latency:
        """Of an engine that is warmed up."""
        stream_ms = statistics.median(self.gpu.times_ms(self.enqueue, seconds / 2))
        with self.gpu.graph(self.enqueue) as launch:
            return Latency(stream_ms, statistics.median(self.gpu.times_ms(launch, seconds)) if launch else None)

    def profile(self) -> list[dict[str, Any]]:
        """In the form of trtexec's --exportProfile, with each layer's interquartile range added."""
        runs: list[list[tuple[str, float]]] = []
        self.context.profiler = profiler = subclass(
            self.tensorrt.trt.IProfiler, report_layer_time=lambda _, name, ms: runs[-1].append((name, ms))
        )
        for _ in range(_PROFILED_RUNS + 1):
            runs.append([])
            self.run()
        del profiler, runs[0]
        # Layers are known by position, as names can repeat. Control flow can vary the list between runs.
        names = [name for name, _ in runs[-1]]
        times = np.array([[ms for _, ms in run] for run in runs if [name for name, _ in run] == names])
        low, median, high = np.percentile(times, (25, 50, 75), axis=0)
        rows = [
            {
                "name": name,
                "timeMs": float(times[:, i].sum()),
                "averageMs": float(times[:, i].mean()),
                "medianMs": float(median[i]),
                "percentage": float(100 * times[:, i].sum() / (times.sum() or 1)),
                "spreadMs": float(high[i] - low[i]),
            }
            for i, name in enumerate(names)
        ]
        return [{"count": len(times)}, *rows]

    def layer_info(self) -> str:
        inspector = self.engine.create_engine_inspector()
        inspector.execution_context = self.context  # so that dynamic sizes are filled in
        return str(inspector.get_engine_information(self.tensorrt.trt.LayerInformationFormat.JSON))


@contextlib.contextmanager
def executing(
    tensorrt: TensorRT, gpu: Gpu, plan: bytes, feeds: Mapping[str, Array], profile: int = 0
) -> Iterator[Execution]:
    trt = tensorrt.trt
    tensorrt.errors.clear()
    runtime = trt.Runtime(tensorrt.logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context, kept_alive = _create_context(tensorrt, engine, plan) if engine else (None, None)
    if not context:
        raise tensorrt.failure("load the engine")
    if profile:
        context.set_optimization_profile_async(profile, int(gpu.stream))
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    with contextlib.ExitStack() as stack:
        held: list[Any] = [kept_alive]  # what TensorRT has only a pointer to

        def bind(name: str, array: Array) -> None:
            held.append(array)
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            context.set_tensor_address(
                name, array.ctypes.data if on_host else stack.enter_context(gpu.memory(array.nbytes, array))
            )

        for name in (name for name in names if name in feeds):
            # TensorRT 8 narrows INT64 to INT32.
            narrow = feeds[name].dtype == np.int64 and engine.get_tensor_dtype(name) == trt.int32
            if -1 in tuple(engine.get_tensor_shape(name)) and not context.set_input_shape(name, feeds[name].shape):
                raise tensorrt.failure(f"take this shape for {name!r}")
            bind(name, np.array(feeds[name], np.int32 if narrow else None, order="C"))
        for name in (name for name in names if name not in feeds):
            shape = tuple(context.get_tensor_shape(name))
            if min(shape, default=0) >= 0:
                bind(name, np.empty(int(np.prod(shape)) * engine.get_tensor_dtype(name).itemsize, np.uint8))
            else:
                held.append(_output_allocator(trt, lambda size: stack.enter_context(gpu.memory(size))))
                context.set_output_allocator(name, held[-1])
        try:
            yield Execution(tensorrt, gpu, engine, context)
        finally:
            gpu.driver.cuStreamSynchronize(gpu.stream)


def _create_context(tensorrt: TensorRT, engine: Any, plan: bytes) -> tuple[Any, Any]:
    """With what it points to. TensorRT-RTX compiles its kernels here, which takes seconds unless they are cached."""
    if not tensorrt.rtx or tensorrt.cache is None:
        return engine.create_execution_context(), None
    entry = hashlib.sha256(plan).hexdigest()[:32] + ".kernels"
    config = engine.create_runtime_config()
    compiled = config.create_runtime_cache()
    saved = tensorrt.cache.read(entry)
    loaded = saved is not None and compiled.deserialize(saved)
    config.set_runtime_cache(compiled)
    context = engine.create_execution_context(config)
    if context and not loaded:
        tensorrt.cache.write(entry, bytes(compiled.serialize()))
    return context, (config, compiled)


def _output_allocator(trt: Any, allocate: Callable[[int], int]) -> Any:
    """For an output whose size only a run can tell."""
    largest = [0, 0]  # size, address

    def reallocate(_: Any, name: str, memory: int, size: int, *rest: Any) -> int:
        if size > largest[0] or not largest[1]:
            largest[:] = size, allocate(size)
        return largest[1]

    return subclass(
        trt.IOutputAllocator,
        reallocate_output=reallocate,
        reallocate_output_async=reallocate,
        notify_shape=lambda *_: None,
    )
