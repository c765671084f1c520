"""Writes detector.onnx and frames/, to stand in for your own model and images in docs/jobs/detector.md.

The model has the shape of a small YOLO. Its weights are random, so its speed is realistic and its detections are not.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SIDE, CLASSES, FRAMES = 640, 80, 8
random = np.random.default_rng(0)
nodes, weights, channels = [], [], {"images": 3}


def node(module, op, *inputs, width=None, **attributes):
    name = f"{module}/{op}"
    nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
    channels[f"{name}_output"] = width or channels[inputs[0]]
    return f"{name}_output"


def constant(values, dtype=np.float32):
    weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"weight_{len(weights)}"))
    return weights[-1].name


def conv(module, x, width, size=1, stride=1, bias=0.0):
    weight = random.normal(0, (2 / channels[x] / size**2) ** 0.5, (width, channels[x], size, size))
    inputs = x, constant(weight), constant([bias] * width)
    return node(module, "Conv", *inputs, width=width, strides=[stride] * 2, pads=[size // 2] * 4)


def conv_silu(module, x, width, size=1, stride=1):
    y = conv(module, x, width, size, stride)
    return node(module, "Mul", y, node(module, "Sigmoid", y))


def stage(module, x, width):
    x = conv_silu(f"{module}/down", x, width, 3, stride=2)
    y = conv_silu(f"{module}/cv2", conv_silu(f"{module}/cv1", x, width, 3), width, 3)
    return node(module, "Add", x, y)


def merge(module, coarse, fine):
    larger = node(module, "Resize", coarse, "", constant([1, 1, 2, 2]))
    both = node(module, "Concat", larger, fine, axis=1, width=channels[coarse] + channels[fine])
    return conv_silu(module, both, channels[fine])


def head(module, x):
    x = conv_silu(f"{module}/stem", x, 64, 3)
    boxes = node(f"{module}/box", "Sigmoid", conv(f"{module}/box", x, 4))
    scores = node(f"{module}/cls", "Sigmoid", conv(f"{module}/cls", x, CLASSES, bias=-2.25))
    both = node(module, "Concat", node(f"{module}/box", "Mul", boxes, constant(SIDE)), scores, axis=1)
    return node(module, "Reshape", both, constant([0, 4 + CLASSES, -1], np.int64))


def detector():
    p2 = stage("/backbone.2", conv_silu("/backbone.1", "images", 16, 3, stride=2), 32)
    p3 = stage("/backbone.3", p2, 64)
    p4 = stage("/backbone.4", p3, 128)
    p5 = stage("/backbone.5", p4, 256)
    p4 = merge("/neck.4", p5, p4)
    p3 = merge("/neck.3", p4, p3)
    output = node("/head", "Concat", head("/head.3", p3), head("/head.4", p4), head("/head.5", p5), axis=2)
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    found = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", 4 + CLASSES, 8400])
    graph = helper.make_graph(nodes, "detector", [images], [found], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


onnx.save(detector(), "detector.onnx")
Path("frames").mkdir(exist_ok=True)
for number in range(FRAMES):
    patches = random.integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(patches).resize((640, 480), Image.Resampling.NEAREST).save(f"frames/{number}.png")
