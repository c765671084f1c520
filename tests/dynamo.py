"""A model named as PyTorch's dynamo exporter names it."""

from tests.models import model


def dynamo_blocks(count, width=256):
    """Blocks of a norm, a Linear and a Relu, and then a head. Only the parameters' names tell the modules."""
    lines, weights, names, last = [], {}, {}, "x"
    for i in range(count):
        lines += [
            f"norm_{i} = LayerNormalization({last}, gain_{i})",
            f"MatMul_{i} = MatMul(norm_{i}, val_{i})",
            f"linear_{i} = Add(MatMul_{i}, bias_{i})",
            f"relu_{i} = Relu(linear_{i})",
        ]
        weights |= {f"gain_{i}": (width,), f"val_{i}": (width, width), f"bias_{i}": (width,)}
        names |= {f"gain_{i}": f"h.{i}.ln.weight", f"bias_{i}": f"h.{i}.mlp.fc.bias"}
        last = f"relu_{i}"
    signature = f"(float[batch,512,{width}] x) => (float[batch,512,64] head)"
    proto = model(signature, " ".join([*lines, f"head = MatMul({last}, out)"]), **weights, out=(width, 64))
    names["out"] = "head.weight"
    for weight in proto.graph.initializer:
        weight.name = names.get(weight.name, weight.name)
    for node in proto.graph.node:
        node.name = f"node_{node.name}"
        node.input[:] = [names.get(name, name) for name in node.input]
    return proto
