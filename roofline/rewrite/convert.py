"""A model in the precision and placement asked for, in the form that a TensorRT release takes."""

from collections.abc import Callable

import numpy as np

from roofline.layers.placement import UNQUANTIZED, Edge, Placement
from roofline.opspec import Trait
from roofline.rewrite.editable import Editable, has
from roofline.rewrite.float_types import FP32, float_type
from roofline.rewrite.floats import set_floats
from roofline.rewrite.islands import find_islands, quantized_products
from roofline.rewrite.masks import clamp_masks
from roofline.rewrite.opset import require_opset
from roofline.rewrite.parsers import misparsed_nodes
from roofline.rewrite.qdq import add_pairs
from roofline.rewrite.unquantize import remove_pairs
from roofline.rewrite.workarounds import apply_workarounds
from roofline.target.tensorrt import Release
from roofline.terms import DType

PLACEHOLDER_LIMIT = 4.0  # an activation's range where nothing was calibrated: good for timing only
# From which Q/DQ nodes take each type.
PAIR_OPSETS = {DType.INT8: 13, DType.FP16: 19, DType.BF16: 19, DType.FP8: 19, DType.INT4: 21}


def rewrite(
    source: Editable,
    release: Release,
    floats: DType,
    placement: Placement = UNQUANTIZED,
    limit: Callable[[Edge], float] = lambda edge: PLACEHOLDER_LIMIT,
    *,
    keep_pairs: bool = False,
) -> Editable:
    """With `keep_pairs` the graph's own Q/DQ nodes stay, in place of the placement's.

    For a release with no strong typing the floats stay FP32, and its builder flags must allow `floats`.
    """
    model = (source if keep_pairs else in_fp32(source)).copy()
    written = floats if release.strong_typing else DType.FP32
    fp32 = placement.fp32 | misparsed_nodes(model, release)
    if floats == DType.FP16:
        clamp_masks(model, fp32)
    if placement.quantizes:
        added = require_opset(model, min(_opset_for(placement, written), release.highest_opset))
        fp32 |= {name for name, origin in added.items() if origin in fp32}
    if placement.quantizes and not keep_pairs:
        add_pairs(model, placement, limit)
        fp32 |= find_islands(model)
    set_floats(model, written, fp32 | quantized_products(model, placement))
    apply_workarounds(model)
    return model


def _opset_for(placement: Placement, floats: DType) -> int:
    """INT4's is past what TensorRT 10.3 documents, but its parser reads those nodes whatever the opset says."""
    dtypes = {floats, *map(placement.dtype_of, placement.activations), *placement.weights.values()}
    return max(PAIR_OPSETS.get(dtype, 0) for dtype in dtypes)


def in_fp32(source: Editable) -> Editable:
    """With no Q/DQ pairs and no 16-bit floats: what the other precisions are compared with."""
    narrow = any(float_type(value) not in (None, FP32) for value in source.values())
    if not narrow and not any(has(node, Trait.DEQUANTIZES) for node in source.nodes()):
        return source
    model = source.copy()
    remove_pairs(model)
    if narrow:
        set_floats(model, DType.FP32)
    return model


def with_capped_softmax(source: Editable, limit: float) -> Editable:
    """From above only, so that masks still work. This changes results wherever a score was past the limit."""
    model = source.copy()
    cap = model.add_constant("softmax/limit", np.array(limit, np.float32))
    for node in model.nodes():
        if node.op_type == "Softmax":
            capped = model.new_value(f"{node.outputs[0].name}/capped", FP32)
            node.replace_input_with(0, model.insert_before(node, "Min", [node.inputs[0], cap], capped))
    return model
