"""Runs an engine on given inputs, and reads its outputs back."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from roofline.ir import Array
from roofline.live.builder import subclass
from roofline.live.timing import Execution

# The other members of TensorRT's DataType have NumPy's names. Its own `nptype` fails on NumPy 1.24 up to 8.6.0.
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def infer(execution: Execution, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The feeds are converted to the engine's types. Its tensors are left unbound, so time it first."""
    engine, context, trt = execution.engine, execution.context, execution.tensorrt.trt
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = {name: np.array(feeds[name], _dtype(engine, name), order="C") for name in names if name in feeds}
    with contextlib.ExitStack() as stack:
        for name, array in inputs.items():
            if -1 in tuple(engine.get_tensor_shape(name)) and not context.set_input_shape(name, array.shape):
                raise execution.tensorrt.failure(f"take this shape for {name!r}")
            if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
                context.set_tensor_address(name, array.ctypes.data)
            else:
                context.set_tensor_address(name, stack.enter_context(execution.gpu.memory(array.nbytes, array)))
        outputs = {name: _Output(execution, name, stack) for name in names if name not in inputs}
        execution.run()
        return {name: output.read() for name, output in outputs.items()}


def _dtype(engine: Any, name: str) -> np.dtype:
    own = engine.get_tensor_dtype(name).name
    return np.dtype(_NUMPY_NAMES.get(own, own.lower()))


class _Output:
    """Memory for one output. Where only the run can tell its shape, TensorRT asks for memory and then says."""

    def __init__(self, execution: Execution, name: str, stack: contextlib.ExitStack) -> None:
        context, trt = execution.context, execution.tensorrt.trt
        self.gpu, self.stack, self.dtype = execution.gpu, stack, _dtype(execution.engine, name)
        self.shape = tuple(context.get_tensor_shape(name))
        self.address, self.on_host = 0, None
        if execution.engine.get_tensor_location(name) == trt.TensorLocation.HOST:
            self.on_host = np.empty(self.shape, self.dtype)
            context.set_tensor_address(name, self.on_host.ctypes.data)
        elif min(self.shape, default=0) >= 0:
            context.set_tensor_address(name, self._allocate(int(np.prod(self.shape)) * self.dtype.itemsize))
        else:
            self.allocator = subclass(
                trt.IOutputAllocator,
                reallocate_output=lambda _, name, memory, size, *rest: self._allocate(size),
                reallocate_output_async=lambda _, name, memory, size, *rest: self._allocate(size),
                notify_shape=lambda _, name, shape: setattr(self, "shape", tuple(shape)),
            )
            context.set_tensor_address(name, 0)  # or it may reuse the last run's memory, which is freed
            context.set_output_allocator(name, self.allocator)

    def _allocate(self, size: int) -> int:
        self.address = self.stack.enter_context(self.gpu.memory(size))
        return self.address

    def read(self) -> Array:
        if self.on_host is not None:
            return self.on_host
        values = np.empty(self.shape, self.dtype)
        if values.size:
            self.gpu.call("cuMemcpyDtoH", values.ctypes.data, self.address, values.nbytes)
        return values
