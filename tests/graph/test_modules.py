import fnmatch

import pytest

from roofline.graph.model import read_model
from roofline.graph.modules import modules_of, spellings
from roofline.graph.resolve import resolve
from roofline.paths import folded_module, path_of
from tests.dynamo import dynamo_blocks
from tests.models import model


def modules(proto, scopes=None):
    return modules_of(resolve(read_model(proto)).nodes, scopes or {})


def test_weights_place_their_nodes_and_those_between():
    found = modules(dynamo_blocks(2))
    assert found == {
        "node_norm_0": "h.0.ln",
        "node_MatMul_0": "h.0.mlp.fc",  # by the bias after it
        "node_linear_0": "h.0.mlp.fc",
        "node_relu_0": "h.0",
        "node_norm_1": "h.1.ln",
        "node_MatMul_1": "h.1.mlp.fc",
        "node_linear_1": "h.1.mlp.fc",
        "node_relu_1": "h.1",
        "node_head": "head",
    }


@pytest.mark.parametrize(("weight", "owner"), [("lm_head.weight", "y"), ("embed.weight", "e")])
def test_a_tied_weight_places_the_node_that_it_is_named_for(weight, owner):
    body = "e = Gather(w, ids) t = Transpose(w) y = MatMul(e, t)"
    proto = model("(int64[4] ids) => (float[4,100] y)", body, w=(100, 8))
    proto.graph.initializer[0].name = proto.graph.node[0].input[0] = proto.graph.node[1].input[0] = weight
    assert modules(proto) == {owner: weight.removesuffix(".weight")}


def test_a_recorded_scope_beats_a_guess():
    scopes = {"node_relu_0": "['', 'h.0', 'h.0.mlp', 'h.0.mlp.act', 'relu']", "node_relu_1": "['', 'relu_1']"}
    found = modules(dynamo_blocks(2), scopes)
    assert (found["node_relu_0"], found.get("node_relu_1")) == ("h.0.mlp.act", None)


@pytest.mark.parametrize("pattern", ["/layer1/*", "/layer1.0/*", "*/conv1/*", "layer1.0.*"])
def test_a_path_may_be_spelled_in_any_usual_way(pattern):
    assert fnmatch.filter(spellings("node_Conv_3", "layer1.0.conv1"), pattern)


@pytest.mark.parametrize(
    ("path", "module"),
    [
        (path_of("node_addmm_3", "transformer.h.11.mlp.c_fc"), "transformer/h.*/mlp/c_fc"),  # dynamo
        ("/layer1/layer1.2/conv3/Conv", "layer1.*/conv3"),  # TorchScript
        ("/features/features.2/features.2.1/block/block.0/block.0.0/Conv", "features.*.*/block.0.0"),
        ("/layers.2/blocks.1/Add", "layers.*/blocks.*"),
        ("model/block2b_dwconv/depthwise", "model/block*_dwconv"),  # Keras
        ("bert/encoder/layer_7/output/dense/MatMul", "bert/encoder/layer_*/output/dense"),  # TensorFlow
        ("resnetv17_stage1_conv3_fwd", "resnetv*_stage*_conv*_fwd"),  # MXNet
        ("Conv_12", "Conv"),
    ],
)
def test_every_exporter_folds(path, module):
    assert folded_module(path) == module
