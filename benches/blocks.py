"""Small weightless networks, each a few layers of one architecture, for the kinds of kernel that ResNets lack.

They have few distinct layers, so TensorRT builds them quickly.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Net:
    def __init__(self, name, shape):
        self.name, self.shape = name, shape
        self.nodes, self.weights, self.channels = [], [], {"input": shape[1]}

    def op(self, op, *inputs, channels=None, outputs=1, **attrs):
        name = f"{op}_{len(self.nodes)}"
        names = [f"{name}_out{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, name, **attrs))
        self.channels |= dict.fromkeys(names, channels or self.channels.get(inputs[0]))
        return names[0] if outputs == 1 else names

    def weight(self, *shape):
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="absent.data")
        self.weights.append(tensor)
        return tensor.name

    def constant(self, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.array(value, dtype), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, x, filters, size=1, stride=1, groups=1, act="Relu"):
        weight = self.weight(filters, self.channels[x] // groups, size, size)
        pads = [size // 2 * (size % 2)] * 4
        y = self.op(
            "Conv", x, weight, self.weight(filters), channels=filters, strides=[stride] * 2, pads=pads, group=groups
        )
        return y if act is None else self.op("Mul", y, self.op("Sigmoid", y)) if act == "SiLU" else self.op(act, y)

    def linear(self, x, inputs, outputs):
        return self.op("Add", self.op("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def concat(self, *xs):
        return self.op("Concat", *xs, axis=1, channels=sum(self.channels[x] for x in xs))

    def pool(self, x, op="MaxPool", size=2, stride=2):
        return self.op(op, x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2 * (size % 2)] * 4)

    def model(self, output):
        graph = helper.make_graph(
            self.nodes,
            self.name,
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * 4)],
            self.weights,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnext():
    net = Net("resnext", [16, 256, 56, 56])
    x = "input"
    for width, inner in ((256, 128), (1024, 512)):
        if width != 256:
            x = net.conv(net.pool(net.pool(x)), width)
        for groups in (32, inner // 16, 32):
            y = net.conv(net.conv(net.conv(x, inner), inner, 3, groups=groups), width, act=None)
            x = net.op("Relu", net.op("Add", y, x))
    return net.model(net.op("GlobalAveragePool", x))


def convnext():
    net = Net("convnext", [16, 3, 224, 224])
    x = "input"
    for width, patch in ((96, 4), (384, 4)):
        x = net.conv(x, width, patch, patch, act=None)
        for _ in range(2):
            y = net.op("Transpose", net.conv(x, width, 7, groups=width, act=None), perm=[0, 2, 3, 1])
            y = net.linear(net.op("LayerNormalization", y, net.weight(width), net.weight(width)), width, 4 * width)
            gate = net.op("Add", net.op("Erf", net.op("Div", y, net.constant(math.sqrt(2)))), net.constant(1))
            y = net.linear(net.op("Mul", net.op("Mul", y, gate), net.constant(0.5)), 4 * width, width)
            x = net.op("Add", x, net.op("Transpose", y, perm=[0, 3, 1, 2]))
    return net.model(net.op("GlobalAveragePool", x))


def densenet():
    net = Net("densenet", [16, 64, 56, 56])
    parts = [net.conv("input", 128)]
    for _ in range(3):
        x = net.concat(*parts) if len(parts) > 1 else parts[0]
        x = net.op("Relu", net.op("BatchNormalization", x, *(net.weight(net.channels[x]) for _ in range(4))))
        parts.append(net.conv(net.conv(x, 128), 32, 3, act=None))
    return net.model(net.op("GlobalAveragePool", net.pool(net.concat(*parts), "AveragePool")))


def yolo():
    net = Net("yolo", [1, 3, 640, 640])
    x = net.conv("input", 32, 3, 2, act="SiLU")
    levels = []
    for width in (64, 128):
        x = net.conv(net.conv(x, width, 3, 2, act="SiLU"), width, act="SiLU")
        parts = net.op("Split", x, axis=1, outputs=2, channels=width // 2)
        for _ in range(2):
            y = net.conv(net.conv(parts[-1], width // 2, 3, act="SiLU"), width // 2, 3, act="SiLU")
            parts.append(net.op("Add", parts[-1], y))
        levels.append(x := net.conv(net.concat(*parts), width, act="SiLU"))
    up = net.op("Resize", x, "", net.constant([1, 1, 2, 2]), mode="nearest")
    return net.model(net.conv(net.concat(up, levels[0]), 64, act="SiLU"))


def unet():
    net = Net("unet", [4, 32, 256, 256])
    skip = net.conv("input", 32, 3)
    x = net.conv(net.conv(net.pool(skip), 128, 3), 128, 3)
    x = net.op("ConvTranspose", x, net.weight(128, 32, 2, 2), strides=[2, 2], channels=32)
    return net.model(net.conv(net.conv(net.concat(x, skip), 32, 3), 2, act=None))


def resnet_single():
    """Basic blocks at a batch of 1, where every kernel is too small for the GPU."""
    net = Net("resnet_single", [1, 3, 224, 224])
    x = net.pool(net.conv("input", 64, 7, 2), size=3)
    for width in (64, 128, 256, 512):
        x = x if width == 64 else net.conv(x, width, 3, 2)
        for _ in range(2):
            x = net.op("Relu", net.op("Add", net.conv(net.conv(x, width, 3), width, 3, act=None), x))
    return net.model(net.op("GlobalAveragePool", x))


BLOCKS = {build.__name__: build for build in (resnext, convnext, densenet, yolo, unet, resnet_single)}

if __name__ == "__main__":
    for name, build in BLOCKS.items():
        onnx.save(build(), f"{name}.onnx")
