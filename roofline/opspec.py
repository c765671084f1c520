"""What can be said of an operator: its shapes, its work, what each input is for, and its traits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from roofline.terms import Family, Term

if TYPE_CHECKING:
    from roofline.ir import Form, Node


class Product(NamedTuple):
    """`batch` matrix products of [m, k x taps] by [k x taps, n]. A convolution's k is its input channels."""

    m: int
    n: int
    k: int
    taps: int = 1
    batch: int = 1

    @property
    def macs(self) -> int:
        return self.m * self.n * self.k * self.taps * self.batch


_WHOLE: Mapping[int, int] = MappingProxyType({})


class Work(NamedTuple):
    """What one execution of a node does."""

    macs: int = 0  # in contractions only
    vector_flops: int = 0  # all the rest
    family: Family = Family.OTHER
    reads: Mapping[int, int] = _WHOLE  # elements, by position, of the inputs read in part
    products: tuple[Product, ...] = ()  # the shapes behind `macs`, which set tiles and padding
    transcendentals: int = 0  # in units of one exponential; an erf is a polynomial as well, and counts 2
    writes: Mapping[int, int] = _WHOLE  # as `reads`, of the outputs that are updated in place

    @classmethod
    def of(cls, family: Family, *products: Product, **more: Any) -> "Work":
        """A contraction, whose MACs follow from its products."""
        return cls(macs=sum([product.macs for product in products]), family=family, products=products, **more)


class Use(Term):
    """What an operator takes one of its inputs for."""

    DATA = "data"
    FACTOR = "factor"  # one side of a contraction
    BIAS = "bias"
    INDEX = "index"  # says which values to take or write
    SHAPE = "shape"  # its values set an output's shape, or pick a branch
    SETTING = "setting"  # a scale, a zero point, or a tensor that only lends its type or shape
    BLOCK_SCALES = "block scales"  # not parameters, but a real share of a 4-bit weight's bytes


class Trait(Term):
    """What rules about graphs ask of an operator."""

    # Of its values.
    ELEMENTWISE = "elementwise"  # each output value comes from the input values at its place
    PICKS = "picks"  # it computes nothing: each output value is one of its data's, or lies between them
    RESHAPES = "reshapes"  # its first input's values, in their order
    HOMOGENEOUS = "homogeneous"  # f(s * x) = s * f(x) for s > 0, in its first input
    SUMS = "sums"  # the same, where all its inputs take the factor, as in a sum or a maximum
    SPATIAL = "spatial"  # it pools or resamples each channel of a feature map by itself, and is homogeneous
    WEIGHS = "weighs"  # each output channel is a sum of input channels, weighted by its second input
    GATES = "gates"  # its result is what a gated unit multiplies by
    ENDS_AFFINE = "ends affine"  # a norm that ends by multiplying by its second input, and adding any third
    PER_CHANNEL = "per channel"  # those run along axis 1, not along the last axes
    CASTS = "casts"
    RANDOM = "random"  # never constant, whatever its inputs
    READS_SHAPE = "reads shape"  # of its input, and not its values
    SIZED_BY_VALUES = "sized by values"  # only a run can tell its output's shape
    PARTIAL_SHAPES = "partial shapes"  # its shape rule also takes inputs with unknown sizes
    # Of its work.
    HEAVY = "heavy"  # it can hold most of a model's time, so no advice is given while it is uncounted
    TRANSCENDENTAL = "transcendental"  # it takes an exp, an erf or the like for each value
    # Of fusion.
    AFFINE = "affine"  # with constant operands, it folds into a product's scale and bias
    SCALES = "scales"  # likewise, into a scale alone
    CLAMPS = "clamps"  # an activation that even a depthwise kernel takes
    JOINS = "joins"  # a convolution can take it as its residual
    # Of quantization.
    INT8 = "int8"  # TensorRT has an INT8 kernel for it
    COMMUTES = "commutes"  # with a QuantizeLinear, which TensorRT therefore moves above it
    QUANTIZES = "quantizes"
    DEQUANTIZES = "dequantizes"
    INTEGER = "integer"  # a QOperator form, which takes quantized tensors with no DequantizeLinear
    PACKED = "packed"  # its N x K weights are stored several to a byte


WorkRule = Callable[["Node"], Work]
# Gets the node with its inputs. Gives each output's form, or just its shape for the first input's type; or None, to
# leave the node to ONNX.
ShapeRule = Callable[["Node"], "Sequence[Form | Sequence[int]] | None"]
# Gets the node with its inputs and outputs, and raises ContradictionError if it cannot run.
Check = Callable[["Node"], None]
# Gets the node and each input's value, None for an absent one. Gives the output's value, or a list of several.
FoldRule = Callable[..., Any]


class ContradictionError(Exception):
    """The node cannot run on inputs of these shapes."""


@dataclass(frozen=True, kw_only=True, slots=True)
class OpSpec:
    work: WorkRule | None = None  # None for an operator that we do not know
    shapes: ShapeRule | None = None  # None where ONNX's own rule is sound
    opset: int | None = None  # whose rule in ONNX to use, where the early ones are wrong
    check: Check | None = None  # for the contradictions that ONNX's rule lets through
    fold: FoldRule | None = None  # for small constants, which shapes may depend on
    uses: tuple[Use, ...] = ()  # of the first inputs
    rest: Use = Use.DATA  # of the others
    traits: frozenset[Trait] = frozenset()

    def use(self, position: int) -> Use:
        return self.uses[position] if position < len(self.uses) else self.rest


UNKNOWN = OpSpec()
