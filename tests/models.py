"""Small models for tests, written in ONNX's text syntax."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import roofline
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.quantization.runtime import saturating_passes
from roofline.work.count import count

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
RESNET50 = ROOT / "examples/resnet50.onnx"
EFFICIENTNET = ROOT / "examples/efficientnet_b0.onnx"
ENCODER = DATA / "encoder_base.onnx"


def model(signature, body, opset=17, extra="", **weights):
    """A weight is an array, or a shape for a seeded random one. Each node is named for its first output."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "custom" : 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {signature} {{ {body} }} {extra}")
    generator = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (generator.standard_normal(value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def ints(*values):
    return np.array(values, np.int64)


def workload(proto, **pins):
    return count(resolve(read_model(proto), Sizes(**pins)))


def shapes(proto, **pins):
    return {t.name: t.shape for node in workload(proto, **pins).graph.nodes for t in node.outputs}


def layers(proto, precision="fp32", hw="a100", **options):
    return roofline.analyze(proto, hw, precision=precision, **options).runs[0].layers


def groups(proto, precision="fp16", **options):
    return [set(layer.nodes) for layer in layers(proto, precision, **options) if layer.kind == "kernel"]


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def run_optimized(path, feeds):
    """In a default session. Where its INT8 sums saturate, it must still run, but one that sums rightly answers."""
    outputs = onnxruntime.InferenceSession(path).run(None, feeds)
    if passes := saturating_passes():
        return onnxruntime.InferenceSession(path, disabled_optimizers=set(passes)).run(None, feeds)
    return outputs


def small_cnn(width=64, side=32):
    """A stem, a residual block, pooling and a classifier."""
    return model(
        f"(float[batch,3,{side},{side}] x) => (float[batch,10] y)",
        """stem = Conv<pads=[1,1,1,1]>(x, w0) a = Relu(stem)
           c1 = Conv<pads=[1,1,1,1]>(a, w1) b = Relu(c1)
           c2 = Conv<pads=[1,1,1,1]>(b, w2) sum = Add(c2, a) c = Relu(sum)
           pool = GlobalAveragePool(c) flat = Flatten(pool) y = Gemm<transB=1>(flat, w3)""",
        w0=(width, 3, 3, 3),
        w1=(width, width, 3, 3),
        w2=(width, width, 3, 3),
        w3=(10, width),
    )


def random_cnn(seed, steps=6):
    """Convolutions, pools, sums and concatenations in a seeded random graph."""
    generator = np.random.default_rng(seed)
    tensors, body, weights = {"x": int(generator.choice([16, 32]))}, [], {}
    for step in range(steps):
        name, source = f"t{step}", str(generator.choice(list(tensors)[-2:]))
        other = str(generator.choice(list(tensors)))
        kind = generator.choice(["conv", "conv", "conv", "depthwise", "pool", "join"]) if step else "conv"
        tensors[name] = tensors[source]
        if kind == "conv":
            tensors[name], size = int(generator.choice([8, 32, 32, 128])), int(generator.choice([1, 3]))
            weights[f"w{step}"] = (tensors[name], tensors[source], size, size)
            body.append(f"c{step} = Conv<pads={[size // 2] * 4}>({source}, w{step}) {name} = Relu(c{step})")
        elif kind == "depthwise":
            weights[f"w{step}"] = (tensors[name], 1, 3, 3)
            body.append(f"{name} = Conv<pads=[1,1,1,1], group={tensors[name]}>({source}, w{step})")
        elif kind == "pool":
            body.append(f"{name} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({source})")
        elif tensors[other] == tensors[source]:
            body.append(f"{name} = Add({source}, {other})")
        else:
            tensors[name] += tensors[other]
            body.append(f"{name} = Concat<axis=1>({source}, {other})")
    signature = f"(float[batch,{tensors['x']},28,28] x) => (float[?,?,?,?] t{steps - 1})"
    return model(signature, " ".join(body), **weights)


def attention_block(width=64, tokens=16, gain=1.0):
    """A written-out RMS norm, then masked attention. `gain` scales Q and K."""
    generator = np.random.default_rng(0)
    q, k, v = (generator.standard_normal((3, width, width)) / width**0.5).astype(np.float32)
    return model(
        f"(float[batch,{tokens},{width}] x, float[batch,1,{tokens}] keep) => (float[batch,{tokens},{width}] y)",
        """square = Pow(x, two) mean = ReduceMean<axes=[-1]>(square) rms = Sqrt(mean) n = Div(x, rms)
           q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv) kt = Transpose<perm=[0,2,1]>(k)
           dots = MatMul(q, kt) scores = Mul(dots, scale)
           drop = Sub(one, keep) mask = Mul(drop, lowest) masked = Add(scores, mask)
           p = Softmax(masked) y = MatMul(p, v)""",
        wq=q * np.float32(gain),
        wk=k * np.float32(gain),
        wv=v,
        two=np.float32(2),
        one=np.float32(1),
        scale=np.float32(width**-0.5),
        lowest=np.float32(-3.4e38),
    )
