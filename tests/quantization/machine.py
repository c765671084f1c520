"""A stand-in for a GPU and TensorRT. An engine is its ONNX file, run by ONNX Runtime, with times from a table."""

import contextlib
import ctypes
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import onnx

import roofline
from roofline.live.builder import installed_release
from roofline.live.timing import Execution, Latency
from roofline.quantization import engines
from roofline.quantization.runtime import Optimization, Session
from roofline.quantization.samples import Sample
from roofline.rewrite.load import open_model
from roofline.rewrite.save import save_model

TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF"}


class Callbacks:
    def __init__(self):
        pass


TRT = SimpleNamespace(TensorLocation=SimpleNamespace(HOST="host"), IOutputAllocator=Callbacks)


class Gpu:
    name, sms, memory_bytes, pci_bus_id, integrated = "Tesla T4", 40, 15 << 30, "", False

    def __init__(self):
        self.live = {}

    @contextlib.contextmanager
    def memory(self, size, content=None):
        block = np.zeros(max(size, 1), np.uint8)
        if content is not None:
            block[:size] = content.ravel().view(np.uint8)
        self.live[block.ctypes.data] = block
        yield block.ctypes.data
        del self.live[block.ctypes.data]

    def call(self, function, host, device, size):
        assert function == "cuMemcpyDtoH"
        ctypes.memmove(host, self.live[device][:size].tobytes(), size)


class Engine:
    """Its own execution context too."""

    def __init__(self, machine, plan):
        self.machine, self.proto = machine, onnx.load_from_string(plan)
        self.session = Session(open_model(self.proto), Optimization.NONE)  # it rounds FP16 as a GPU does
        self.draw = int(next(entry.value for entry in self.proto.metadata_props if entry.key == "draw"))
        self.is_wrong = self.draw in machine.wrong_draws
        self.inputs = [value.name for value in self.proto.graph.input]
        self.tensors = {v.name: v.type.tensor_type for v in (*self.proto.graph.input, *self.proto.graph.output)}
        self.num_io_tensors = len(self.tensors)
        self.shapes, self.addresses, self.allocators = {}, {}, {}

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_location(self, name):
        return "device"

    def dtype(self, name):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.tensors[name].elem_type)
        return np.dtype(np.int32) if dtype == np.int64 else dtype  # as TensorRT 8 narrows it

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=TYPE_NAMES.get(self.dtype(name).name, self.dtype(name).name.upper()))

    def get_tensor_shape(self, name):
        sizes = {}
        if name not in self.inputs:
            for source, shape in self.shapes.items():
                sizes |= {dim.dim_param: size for dim, size in zip(self.tensors[source].shape.dim, shape)}
        return [dim.dim_value or sizes.get(dim.dim_param, -1) for dim in self.tensors[name].shape.dim]

    def set_input_shape(self, name, shape):
        low, _, high = self.machine.builds[-1].profiles[0][name]
        self.shapes[name] = shape
        return all(a <= size <= b for a, size, b in zip(low, shape, high))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def run(self):
        memory, feeds = self.machine.gpu.live, {}
        for name in self.inputs:
            shape = self.shapes.get(name) or self.get_tensor_shape(name)
            value = memory[self.addresses[name]].view(self.dtype(name)).reshape(shape)
            feeds[name] = value.astype(onnx.helper.tensor_dtype_to_np_dtype(self.tensors[name].elem_type))
        for output, result in zip(self.proto.graph.output, self.session.run(Sample(feeds, None, "the GPU"))):
            spoilt = self.machine.spoil(self.quantized(), result * np.inf if self.is_wrong else result)
            value, address = spoilt.astype(self.dtype(output.name)), None
            if allocator := self.allocators.get(output.name):
                address = allocator.reallocate_output(output.name, 0, value.nbytes, 256)
                allocator.notify_shape(output.name, value.shape)
            memory[address or self.addresses[output.name]][: value.nbytes] = value.ravel().view(np.uint8)

    def products(self):
        return [node for node in self.proto.graph.node if node.op_type in ("Conv", "MatMul")]

    def quantized(self):
        dequantized = {node.output[0] for node in self.proto.graph.node if node.op_type == "DequantizeLinear"}
        return {node.name for node in self.products() if node.input[1] in dequantized}


@dataclass
class Machine:
    """For a chain of products. A change of type between two of them costs a reformat."""

    version: str = "10.3.0"
    int8_ms: dict = field(default_factory=dict)  # 0.5 where it is not listed, and 1 in FP16
    reformat_ms: float = 0.05
    slow_draws: dict = field(default_factory=dict)  # how many times as long the INT8 engines of each draw take
    wrong_draws: set = field(default_factory=set)
    luck: object = lambda draw: 1  # scales one timing
    spoil: object = lambda quantized, output: output
    before_build: object = lambda number: None
    builds: list = field(default_factory=list)
    gpu: Gpu = field(default_factory=Gpu)

    def rows(self, names, quantized):
        rows, before = [], False
        for name in names:
            if (name in quantized) != before:
                rows.append((f"Reformatting CopyNode for Input Tensor 0 to {name}", self.reformat_ms))
            before = name in quantized
            rows.append((name, self.int8_ms.get(name, 0.5) if before else 1.0))
        return rows

    def ms(self, names, quantized):
        return sum(ms for _, ms in self.rows(names, quantized))

    def install(self, monkeypatch, folder):
        def build(model, options):
            self.before_build(len(self.builds) + 1)
            self.builds.append(options)
            save_model(model.with_metadata({"draw": str(options.draw)}), path := folder / "built.onnx")
            return path.read_bytes()

        def trace(job):
            raise roofline.RooflineError("it ended with status -11")

        tensorrt = SimpleNamespace(
            trt=TRT,
            version=self.version,
            release=installed_release(self.version, rtx=False),
            plugins=[],
            cache=None,
            build=build,
            failure=lambda what: roofline.RooflineError(f"TensorRT could not {what}."),
        )
        monkeypatch.setattr(engines, "Gpu", lambda: contextlib.nullcontext(self.gpu))
        monkeypatch.setattr(engines, "TensorRT", lambda: tensorrt)
        monkeypatch.setattr(engines, "executing", self.executing)
        monkeypatch.setattr(engines, "trace_kernels", trace)
        return self

    @contextlib.contextmanager
    def executing(self, tensorrt, gpu, plan, feeds):
        engine = Engine(self, plan)
        assert all(feeds[name].dtype == engine.dtype(name) for name in engine.inputs if feeds[name].dtype.kind == "f")
        rows = self.rows([node.name for node in engine.products()], engine.quantized())
        slower = self.slow_draws.get(engine.draw, 1) if engine.quantized() else 1
        rows = [(name, ms * slower) for name, ms in rows]
        execution = Execution(tensorrt, gpu, engine, engine)
        execution.run, execution.warm_up = engine.run, lambda: None
        execution.latency = lambda seconds=None: Latency(99.0, self.luck(engine.draw) * sum(ms for _, ms in rows))
        execution.layer_info = lambda: json.dumps({"Layers": [name for name, _ in rows]})
        execution.profile = lambda: [{"count": 40}, *({"name": name, "averageMs": ms} for name, ms in rows)]
        yield execution
