"""The suite: small graphs with the kernels that real models hold. A graph follows from its name alone."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from onnx import ModelProto

from roofline.errors import RooflineError
from roofline.fitting import maps, tokens
from roofline.fitting.net import Net
from roofline.target.target import Target
from roofline.target.tensorrt import Release
from roofline.terms import Precision, Term

MINUTES = 10
_OPTIMIZATION_LEVEL = 2  # it builds in half the time of the default, and its engines are about 2% slower
LARGEST = 1 << 25  # values in an activation, on a GPU of this many FP16 TFLOPS
_AT_TFLOPS = 1000
_GRAPHS = 24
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
    usual: bool = False  # with none of the rarer sizes, on which a short calibration would spend itself

    @property
    def name(self) -> str:
        return f"{self.topic}-{self.precision}-{self.number}"

    def graph(self) -> tuple[ModelProto, dict[str, str]]:
        """In FP32 and with no weights. The pins say where it is quantized, whatever the forecast would plan."""
        net = Net(self.name, round(self.largest * _SIZES[self.number % len(_SIZES)]), usual=self.usual)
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


def calibration_cases(target: Target) -> list[Case]:
    """In an order whose every beginning is a fair sample, at sizes that this GPU builds quickly."""
    hardware, floats, int8 = target.hardware, Precision(target.floats), Precision.INT8
    turn = [(Topic.IMAGES, floats), (Topic.IMAGES, int8), (Topic.TOKENS, floats)] * 2
    turn += [(Topic.IMAGES, floats), (Topic.TOKENS, int8), (Topic.HYBRIDS, floats)]
    if not target.tensorrt.kernels.int8_convolutions:
        turn = [(Topic.TOKENS, floats) if kind == (Topic.IMAGES, int8) else kind for kind in turn]
    turn = [(topic, precision) for topic, precision in turn if hardware.supports(precision)]
    largest = round(LARGEST * math.sqrt(min(hardware.matrix_tflops(floats) / _AT_TFLOPS, 1)))
    cases, seen = [], Counter[tuple[Topic, Precision]]()
    for kind in itertools.islice(itertools.cycle(turn), _GRAPHS):
        cases.append(Case(*kind, seen[kind], max(largest, LARGEST // 16), usual=True))
        seen[kind] += 1
    return cases


def optimization_level(release: Release) -> int | None:
    """At which the suite is built. None for a release that has no levels."""
    return _OPTIMIZATION_LEVEL if not release.rtx and release.version >= (8, 6) else None


def seconds_of(minutes: float) -> float:
    if not 0 < minutes <= 24 * 60:
        raise RooflineError(f"--minutes takes a number above 0 and up to a day's, not {minutes}.")
    return 60 * minutes


def _pins(net: Net, precision: Precision) -> dict[str, str]:
    """Attention stays in FP16, as in most plans."""
    weights = {tensor.name for tensor in net.weights}
    pins = {"*": str(precision)}
    for node in net.nodes:
        attends = node.op_type == "MatMul" and node.input[1] not in weights
        if attends or (node.op_type == "Conv" and net.chance(_LEFT_IN_FP16)):
            pins[node.name] = Precision.FP16
    return pins
