"""The suite's graphs are valid, repeatable, and cover what real models hold."""

import lzma

import onnx
import pytest

import roofline
from benches import kernel_table
from roofline.fitting.suite import LARGEST, Case, Topic, calibration_cases
from roofline.target.target import load_target
from roofline.terms import Precision


@pytest.mark.parametrize("usual", [False, True])
@pytest.mark.parametrize("topic", Topic)
def test_every_graph_has_the_shapes_that_onnx_infers_and_is_counted_whole(topic, usual):
    for number in range(6):
        case = Case(topic, Precision.INT8, number, LARGEST >> number, usual)
        model, pin = case.graph()
        onnx.shape_inference.infer_shapes(model, strict_mode=True)  # it compares them with the stated outputs
        result = roofline.analyze(model, "orin", precision="int8", pin=pin)
        assert result.model.complete
        assert any(layer.precision == "int8" and layer.macs for layer in result.run("int8").layers)
        assert case.graph() == (model, pin)


def test_a_graph_is_still_the_one_that_was_traced():
    table = kernel_table.read()
    for topic, number, release in ((Topic.IMAGES, 4, "8.6"), (Topic.TOKENS, 7, "rtx")):
        case = Case(topic, Precision.FP16, number, LARGEST)
        traced = sum(layer.macs for layers, _ in table[case.name, release] for layer in layers)
        assert roofline.analyze(case.graph()[0], "h100", precision="fp16").model.macs == traced


def test_the_table_holds_every_kind_of_kernel():
    layers = [layer for engine in kernel_table.read().values() for (layer,), _ in engine]
    convolutions = [layer for layer in layers if layer.family == "conv"]
    assert len({(layer.name, layer.likeness) for layer in layers}) > 2000
    assert {"depthwise", "matmul", "attention", "norm", "pool", "resize", "reformat"} < {x.family for x in layers}
    assert {layer.precision for layer in layers if layer.macs} == {"fp32", "fp16", "int8", "fp8"}
    assert {len(layer.operands[0].shape) for layer in convolutions} >= {3, 4, 5}
    assert {layer.operands[0].shape[0] for layer in convolutions} >= {1, 64}
    assert "H100" in lzma.decompress(kernel_table.TABLE.read_bytes()).decode().split("\ngraph,")[0]


@pytest.mark.parametrize(("hw", "tensorrt"), [("t4", "8.5"), ("orin-nano", "10"), ("rtx4090", "rtx")])
def test_a_calibration_starts_with_a_bit_of_everything_that_builds(hw, tensorrt):
    cases = calibration_cases(load_target(hw, tensorrt))
    first = {(case.topic, case.precision) for case in cases[:3]}
    assert {(Topic.IMAGES, "fp16"), (Topic.TOKENS, "fp16")} <= first
    assert ((Topic.IMAGES, "int8") in first) == (tensorrt != "rtx")
    assert len({case.name for case in cases}) == len(cases)
