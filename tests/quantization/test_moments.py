"""Rounding that makes up for its errors, judged by ONNX Runtime on inputs that it was not fitted to."""

import numpy as np
import pytest

from roofline.quantization.moments import Moments
from roofline.rewrite.load import open_model
from roofline.rewrite.qdq import channel_axis, weight_scales
from roofline.rewrite.rounding import nearest
from roofline.terms import DType
from tests.models import model, run


def alike(shape, axis, seed):
    """Inputs that have a mean, and whose channels mostly move together."""
    random = np.random.default_rng(seed)
    shared = random.standard_normal([1 if index == axis else size for index, size in enumerate(shape)])
    return np.float32(2 + shared + random.standard_normal(shape) / 5)


@pytest.mark.parametrize(
    ("node", "weight", "shape", "axis"),
    [
        ("Conv<pads=[1,1,1,1], strides=[2,1]>", (16, 70, 3, 3), (8, 70, 12, 12), 1),
        ("Conv<group=2, dilations=[2]>", (16, 20, 3), (8, 40, 50), 1),
        ("MatMul", (1301, 24), (8, 64, 1301), 2),
        ("Gemm<transB=1>", (24, 96), (256, 96), 1),
    ],
)
def test_the_error_and_its_mean_fall_and_the_scales_stay(node, weight, shape, axis):
    weight = np.random.default_rng(0).standard_normal(weight, np.float32)

    def layer(values):
        return model(f"(float{list(shape)} x) => (float[] y)", f"y = {node}(x, w)", w=values)

    (product,) = open_model(layer(weight)).graph
    moments, outputs = Moments(product, 4), channel_axis(product)
    for seed in range(4):
        moments.add(alike(shape, axis, seed))
    steps, scales = moments.steps(weight, np.ones(shape[axis])), weight_scales(weight, outputs, DType.INT8)
    rounded = np.moveaxis(np.moveaxis(steps, outputs, -1) * scales, -1, outputs).astype(np.float32)
    assert np.array_equal(nearest(rounded, outputs), rounded)
    plain, ours = (
        np.moveaxis(run(layer(each - weight), {"x": alike(shape, axis, 9)})[0], axis, 0).reshape(len(scales), -1)
        for each in (nearest(weight, outputs), rounded)
    )
    assert np.linalg.norm(ours) < np.linalg.norm(plain) / 3
    assert np.linalg.norm(ours.mean(1)) < np.linalg.norm(plain.mean(1)) / 3
