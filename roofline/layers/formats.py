"""The types and layouts in which kernels hand tensors to each other."""

import functools
from typing import NamedTuple

from roofline.terms import DType, Term


class Layout(Term):
    PLAIN = "plain"  # what float kernels share
    BLOCKED = "blocked"  # a quantized convolution's blocks of channels, which it keeps even when it writes floats
    LINEAR = "linear"  # of a model's own 16-bit feature maps, with channels first
    ANY = "any"  # of a reader that takes either


class Format(NamedTuple):
    dtype: DType
    layout: Layout = Layout.PLAIN
    quantized: bool = False  # it goes through a Q/DQ pair

    def suits(self, wanted: "Format") -> bool:
        return self.dtype == wanted.dtype and wanted.layout in (Layout.ANY, self.layout)


@functools.cache
def quantized_format(dtype: DType) -> Format:
    return Format(dtype, Layout.ANY, quantized=True)


Wanted = frozenset[Format]  # of one tensor, by all its readers


@functools.cache  # so that all tensors share a few sets
def also(wanted: Wanted, want: Format) -> Wanted:
    return wanted | {want}


class Signature(NamedTuple):
    """What one kernel takes and gives."""

    precision: DType
    wants: tuple[Format, ...]  # each input, as it must arrive
    reads: tuple[DType, ...]  # and as the kernel reads it: a quantized one may have to be dequantized first
    weights: tuple[DType, ...]
    writes: tuple[tuple[Format, ...], ...]  # each output, in one format or in several
