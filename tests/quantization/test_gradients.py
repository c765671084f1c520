"""Back-propagation, against differences between two runs of ONNX Runtime."""

import os

import numpy as np
import pytest

from roofline.opspec import Trait
from roofline.quantization.gradients import Backward
from roofline.quantization.samples import Sample
from roofline.rewrite.convert import in_fp32
from roofline.rewrite.editable import has
from roofline.rewrite.load import open_model
from tests.models import ints, model, run, workload
from tests.rewrite.generated import generate

WEIGHTS = {"w": (6, 4, 3, 3), "d": (8, 1, 3, 2), "p": (6, 4, 1, 1), "t": (4, 3, 3, 3), "m": (7, 5), "c": (4,)}
WEIGHTS |= {"g": (7,), "n": (9, 252), "v": (7,)}
NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "three": ints(3), "picks": ints(2, 0, 2)}
NUMBERS |= {"pads": ints(0, 0, 1, 2, 0, 0, 0, 1), "twice": np.float32([1, 1, 2, 2]), "half": np.float32(0.5)}
NUMBERS |= {"variance": np.float32([1, 2, 3, 4]), "square": np.float32(2), "yes": np.array(True)}


def gradient(proto, feeds, name="x"):
    """Of the sum of the outputs times random numbers, with those."""
    backward, seeds = Backward(in_fp32(open_model(proto, workload(proto, batch=1).graph)), {name}), {}

    def seeder(end, values):
        return seeds.setdefault(end, np.random.default_rng(1).standard_normal(values.shape, np.float32))

    total = np.zeros(feeds[name].shape)
    for step, found in backward.run(Sample(feeds, None, ""), seeder):
        inputs = [value and value.name for value in step.node.inputs]
        total += sum(each for position, each in found.items() if inputs[position : position + 1] == [name])
    return total, seeds


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w)",
        "y = Conv<dilations=[2,3], pads=[1,1,1,1]>(x, w)",
        'y = Conv<auto_pad="SAME_UPPER", strides=[2,2], group=4>(x, d)',
        'y = Conv<auto_pad="SAME_LOWER", group=4>(x, d)',
        "y = Conv(x, p)",
        "y = Conv<strides=[2,2]>(x, p)",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,0,1], group=2>(x, t)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "y = AveragePool<kernel_shape=[2,3], strides=[2,1]>(x)",
        "y = GlobalAveragePool(x)",
        "y = GlobalMaxPool(x)",
        "y = ReduceMean<axes=[1,-1], keepdims=0>(x)",
        "y = ReduceSum<keepdims=0>(x, two)",
        "y = MatMul(x, m)",
        "y = MatMul(x, v)",
        "a = Transpose<perm=[0,1,3,2]>(x) b = MatMul(x, a) s = Softmax(b) y = MatMul(s, x)",
        "a = Transpose<perm=[1,2,0,3]>(x) y = LogSoftmax<axis=1>(a)",
        "a = Flatten(x) y = Gemm<transB=1, alpha=0.5>(a, n)",
        "y = LayerNormalization(x, g, v)",
        "y = InstanceNormalization(x, c, c)",
        "y = BatchNormalization(x, c, c, c, variance)",
        "a = ReduceMean<axes=[-1]>(x) b = Sub(x, a) e = Pow(b, square) f = ReduceMean<axes=[-1]>(e) s = Sqrt(f)"
        " y = Div(b, s)",
        "a = Sigmoid(x) b = Mul(x, a) e = Erf(b) f = Relu(e) y = HardSwish(f)",
        "a = Clip(x, , half) b = Less(x, half) y = Where(b, a, g)",
        "a, b = Split<axis=1>(x) e = Tanh(a) y = Concat<axis=1>(b, e, b)",
        "a = Slice(x, one, three, two) y = Gather<axis=3>(a, picks)",
        "a = Pad(x, pads) y = Resize(a, , twice)",
        "y = DepthToSpace<blocksize=2>(x)",
    ],
)
def test_a_gradient_predicts_a_small_change(body):
    proto = model("(float[1,4,9,7] x) => (float[] y)", body, **WEIGHTS, **NUMBERS)
    x, change = np.random.default_rng(0).standard_normal((2, 1, 4, 9, 7), np.float32)
    found, seeds = gradient(proto, {"x": x})
    direction = (change + found / found.std()).astype(np.float32)  # so that the change is far from 0
    above, below = (run(proto, {"x": x + step * direction})[0] for step in (1e-3, -1e-3))
    assert np.sum(found * direction) == pytest.approx(np.sum((above - below) * seeds["y"]) / 2e-3, rel=0.01)


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("float[] y", "a = Mul(x, half) y = LRN<size=3>(a)"),
        ("int64[] y", "a = Mul(x, half) y = ArgMax(a)"),
        (
            "float[] y",
            """a = Mul(x, half) y = If<then_branch = t () => (float[] i) { i = Relu(a) },
                                       else_branch = f () => (float[] j) { j = Neg(a) }>(yes)""",
        ),
    ],
)
def test_an_operator_with_no_rule_passes_a_gradient_of_about_the_right_size(output, body):
    x = np.random.default_rng(0).standard_normal((1, 4, 9, 7), np.float32)
    found, _ = gradient(model(f"(float[1,4,9,7] x) => ({output})", body, **NUMBERS), {"x": x})
    assert 0.25 < found.std() < 0.75


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROOFLINE_SEEDS", "20"))))
def test_generated_models_give_finite_gradients(seed):
    proto, feeds = generate(seed)
    source = in_fp32(open_model(proto, workload(proto, batch=1).graph))
    backward = Backward(source, {node.inputs[0].name for node in source.graph if has(node, Trait.HEAVY)})
    found = [each.of_inputs for each in backward.run(Sample(feeds, None, ""), lambda _, end: np.ones_like(end))]
    assert all(np.isfinite(values).all() for each in found for values in each.values())
