"""The suite: small graphs with the kernels that real models hold. A graph follows from its name alone."""

from dataclasses import dataclass

from onnx import ModelProto

from roofline.fitting import maps, tokens
from roofline.fitting.net import Net
from roofline.terms import Precision, Term

_LEFT_IN_FP16 = 0.05  # the share of a quantized graph's convolutions, for the conversions beside them
_SIZES = (1, 1 / 32, 1 / 4)  # of the largest, in turn. A small graph stays in L2, weights and all


class Topic(Term):
    IMAGES = "images"
    SIGNALS = "signals"  # 1-D convolutions
    VOLUMES = "volumes"  # 3-D
    HYBRIDS = "hybrids"  # products among convolutions
    TOKENS = "tokens"


@dataclass(frozen=True)
class Case:
    topic: Topic
    precision: Precision
    number: int
    largest: int  # about the most values in an activation

    @property
    def name(self) -> str:
        return f"{self.topic}-{self.precision}-{self.number}"

    def graph(self) -> tuple[ModelProto, dict[str, str]]:
        """In FP32 and with no weights. The pins say where it is quantized, whatever the forecast would plan."""
        net = Net(self.name, round(self.largest * _SIZES[self.number % len(_SIZES)]))
        quantized = self.precision in (Precision.INT8, Precision.FP8)
        if self.topic is Topic.TOKENS:
            for _ in range(2):
                tokens.add_chain(net, patches=not quantized)
        elif self.topic is Topic.HYBRIDS:
            maps.add_chain(net, [maps.channels_last], 1)
        elif self.topic is Topic.IMAGES:
            for _ in range(2):
                maps.add_chain(net, maps.BLOCKS_2D, 3)
        else:
            maps.add_chain(net, maps.BLOCKS_OF_ANY_RANK, 3, rank=1 if self.topic is Topic.SIGNALS else 3)
        return net.model(), _pins(net, self.precision) if quantized else {}


def _pins(net: Net, precision: Precision) -> dict[str, str]:
    """Attention stays in FP16, as in most plans."""
    weights = {tensor.name for tensor in net.weights}
    pins = {"*": str(precision)}
    for node in net.nodes:
        attends = node.op_type == "MatMul" and node.input[1] not in weights
        if attends or (node.op_type == "Conv" and net.chance(_LEFT_IN_FP16)):
            pins[node.name] = Precision.FP16
    return pins
