"""The one pass that puts a reformat wherever a tensor's writer and its readers disagree."""

import functools

from roofline.ir import Tensor
from roofline.layers.flow import Flow
from roofline.layers.formats import Format, Layout, Wanted
from roofline.layers.layer import Layer, conversion
from roofline.result.analysis import Operand
from roofline.terms import Family, Role


def reformats(flow: Flow, tensor: Tensor, writer: str, written: tuple[Format, ...], wanted: Wanted) -> list[Layer]:
    """One for each format that is wanted and was not written. `writer` names its kernel, or is empty for an input."""
    missing = _missing(written, wanted)
    if not missing or not flow.is_real(tensor):
        return []
    source, on_feature_map = written[-1], flow.is_feature_map(tensor)
    operand = Operand(tensor.name, Role.INPUT, tensor.shape, source.dtype, 0)
    pairs = tuple(node for node in flow.views.get(tensor, ()) if flow.family(node) == Family.QDQ)
    layers: list[Layer] = []
    for want in missing:
        nodes = pairs if want.quantized and not layers else ()
        reason = _reason(flow, tensor, writer, source, want)
        layers.append(conversion(operand, tensor.size, want.dtype, reason, nodes, on_feature_map))
    return layers


@functools.cache
def _missing(written: tuple[Format, ...], wanted: Wanted) -> tuple[Format, ...]:
    """The formats to make. A plain layout comes before any layout, which it suits too."""
    missing: list[Format] = []
    for want in sorted(wanted, key=lambda want: (not want.quantized, want.layout != Layout.PLAIN, want.dtype)):
        if not any(given.suits(want) for given in (*written, *missing)):
            missing.append(want)
    return tuple(missing)


def _reason(flow: Flow, tensor: Tensor, writer: str, source: Format, want: Format) -> str:
    if want.dtype == source.dtype and Layout.LINEAR in (source.layout, want.layout):
        return f"the model's {'output' if writer else 'input'} has its channels first, and convolutions last"
    if not writer:
        return "the model's input is quantized" if want.quantized else f"the model's input is {source.dtype.upper()}"
    if want.dtype == source.dtype:
        return f"quantized and {want.dtype.upper()} convolutions lay channels out differently"
    if want.dtype == flow.bound_as(tensor) and tensor in flow.exits:
        return f"the model's output is {want.dtype.upper()}"
    return f"{writer} writes {source.dtype.upper()}, and a reader wants {want.dtype.upper()}"
