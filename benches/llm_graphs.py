"""Weightless graphs of a small decoder's prefill and decode, in operators that TensorRT builds, to time beside `llm`.

    python -m benches.llm_graphs FOLDER

They are the graphs that `llm` prices, with ONNX's operators in place of the server's. The new keys and values are
outputs, and decoding attends to a cache that is an input. Rotary positions are left out.
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from roofline.decoder.build import CONTEXT, NEW_TOKENS, build_step
from roofline.decoder.config import decoder_of_config
from roofline.terms import DType

_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "head_dim": 64}
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
CONFIGS = {
    "smollm2-135m": _LLAMA | dict(zip(_KEYS, (576, 1536, 30, 9, 3, 49152))),
    "llama-3.2-1b": _LLAMA | dict(zip(_KEYS, (2048, 8192, 16, 32, 8, 128256))),
}
PROMPT = 1024
STEPS = {"prefill-b1": (1, PROMPT, PROMPT), "decode-b1": (1, 1, PROMPT), "decode-b32": (32, 1, PROMPT)}


def written_out(name, queries, keys, values):
    """As exporters write it. On an H100, TensorRT-RTX has no kernel for a causal, grouped Attention node."""
    steps = [
        *[("Unsqueeze", [part, "group_axis"], f"{part}.group") for part in (keys, values)],
        *[("Expand", [f"{part}.group", "each_group"], f"{part}.groups") for part in (keys, values)],
        *[("Reshape", [f"{part}.groups", "each_head"], f"{part}.each") for part in (keys, values)],
        ("Transpose", [f"{keys}.each"], f"{name}.columns"),
        ("MatMul", [queries, f"{name}.columns"], f"{name}.scores"),
        ("Mul", [f"{name}.scores", "scale"], f"{name}.scaled"),
        ("Add", [f"{name}.scaled", "future"], f"{name}.masked"),
        ("Softmax", [f"{name}.masked"], f"{name}.shares"),
        ("MatMul", [f"{name}.shares", f"{values}.each"], f"{name}.heads"),
    ]
    attrs = {"Transpose": {"perm": [0, 1, 3, 2]}}
    return [helper.make_node(op, inputs, [output], **attrs.get(op, {})) for op, inputs, output in steps]


def standard_attention(node, decoding):
    """The nodes that stand for a CachedAttention, and the new keys and values among their results."""
    name, (qkv, *cache) = node.name, node.input
    parts = [f"{name}.{part}" for part in "qkv"]
    by_head = [f"{part}.by_head" for part in parts]
    nodes = [helper.make_node("Split", [qkv, "qkv_widths"], parts, axis=2)]
    for part, result in zip(parts, by_head):
        nodes.append(helper.make_node("Reshape", [part, "split_heads"], [f"{part}.split"]))
        nodes.append(helper.make_node("Transpose", [f"{part}.split"], [result], perm=[0, 2, 1, 3]))
    if decoding:
        nodes.append(helper.make_node("Attention", [by_head[0], *cache], [f"{name}.heads"]))
    else:
        nodes += written_out(name, *by_head)
    nodes.append(helper.make_node("Transpose", [f"{name}.heads"], [f"{name}.tokens"], perm=[0, 2, 1, 3]))
    nodes.append(helper.make_node("Reshape", [f"{name}.tokens", "merge_heads"], [name]))
    for each in nodes:
        each.name = each.output[0]
    return nodes, by_head[1:]


def graph_of(config, batch, new_tokens, context):
    decoder = decoder_of_config(config)
    proto = build_step(decoder, DType.FP16, DType.FP16, copies=len(decoder.blocks)).proto
    graph, attention = proto.graph, decoder.blocks[0].attention
    widths = np.array([attention.heads, attention.kv_heads, attention.kv_heads]) * attention.head_size
    constants = {"qkv_widths": widths, "split_heads": [0, 0, -1, attention.head_size], "merge_heads": [0, 0, -1]}
    if new_tokens > 1:
        each_group = [1, 1, attention.heads // attention.kv_heads, 1, 1]
        constants |= {"group_axis": [2], "each_group": each_group, "each_head": [0, -1, context, attention.head_size]}
        floats = {"scale": attention.head_size**-0.5, "future": np.triu(np.full((context, context), -1e4), 1)}
        graph.initializer.extend(numpy_helper.from_array(np.array(v, np.float16), k) for k, v in floats.items())
    graph.initializer.extend(numpy_helper.from_array(np.array(v, np.int64), k) for k, v in constants.items())
    nodes = []
    for node in graph.node:
        replaced, written = standard_attention(node, new_tokens == 1) if node.domain else ([node], [])
        nodes += replaced
        shape = (batch, attention.kv_heads, new_tokens, attention.head_size)
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name in written)
    read = {name for node in nodes for name in node.input}
    inputs = [value for value in graph.input if value.name in read]
    sizes = {"batch": batch, NEW_TOKENS: new_tokens, CONTEXT: context}
    for dim in (dim for value in inputs for dim in value.type.tensor_type.shape.dim):
        dim.dim_value = sizes.get(dim.dim_param, dim.dim_value)
    outputs = [helper.make_tensor_value_info("head", TensorProto.FLOAT16, (batch, decoder.logits)), *graph.output[1:]]
    standard = helper.make_graph(nodes, "decoder", inputs, outputs, graph.initializer)
    return helper.make_model(standard, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config, indent=1))
        for step, sizes in STEPS.items():
            (folder / f"{name}-{step}.onnx").write_bytes(graph_of(config, *sizes).SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
