"""The releases of TensorRT, and what differs between them."""

import re
from dataclasses import dataclass, replace

from roofline.errors import RooflineError
from roofline.target.rules import FusionRules, KernelRules
from roofline.terms import DType

_TYPES_OF_8 = frozenset({DType.FP32, DType.FP16, DType.INT8})
_TYPES_OF_10 = _TYPES_OF_8 | {DType.BF16, DType.FP8, DType.INT4}
# The first release whose parser has the operator: from onnx-tensorrt's importers, and TensorRT's changelog.
_SINCE = {
    "GroupNormalization": (8, 6), "IsInf": (8, 6), "LayerNormalization": (8, 6),
    "CastLike": (10, 0), "Gelu": (10, 0), "Hardmax": (10, 0), "Mish": (10, 0), "DeformConv": (10, 1),
    "BlackmanWindow": (10, 4), "HammingWindow": (10, 4), "HannWindow": (10, 4), "STFT": (10, 5),
    "Attention": (10, 14), "RMSNormalization": (10, 15), "RotaryEmbedding": (10, 15), "TensorScatter": (10, 15),
    "Swish": (11, 0),
}  # fmt: skip
# Standard operators with no importer in 10.1, nor in TensorRT-RTX 1.6. The first row is the QOperator forms.
_NEVER = frozenset(
    "QLinearConv QLinearMatMul ConvInteger MatMulInteger DynamicQuantizeLinear "
    "AffineGrid Bernoulli BitShift CenterCropPad Col2Im Compress DFT Det ImageDecoder MaxRoiPool MaxUnpool "
    "MelWeightMatrix Multinomial Unique Optional OptionalGetElement OptionalHasElement ConcatFromSequence SequenceAt "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence".split()
)
_NOT_IN_RTX = frozenset({"DeformConv"})  # of the later ones, those that 1.6's parser reports as unsupported


@dataclass(frozen=True, kw_only=True)
class Release:
    version: tuple[int, int]
    rtx: bool = False
    weak_typing: bool  # builder flags, such as --fp16, can pick the precision
    strong_typing: bool  # the graph's types can
    highest_opset: int  # that its parser documents
    types: frozenset[DType]  # that it has kernels for
    fusion: FusionRules = FusionRules()
    kernels: KernelRules = KernelRules()

    @property
    def name(self) -> str:
        """As `--tensorrt` takes it."""
        return "rtx" if self.rtx else f"{self.version[0]}.{self.version[1]}"

    @property
    def generation(self) -> str:
        """Of its kernels, as a hardware file's `releases` names it."""
        return "rtx" if self.rtx else "8" if self.version < (10, 0) else "10"

    def parses(self, op: str) -> bool:
        """Whether its parser has this standard operator."""
        if op in _NEVER:
            return False
        return op not in _NOT_IN_RTX if self.rtx else self.version >= _SINCE.get(op, (0, 0))

    def __str__(self) -> str:
        return "TensorRT-RTX" if self.rtx else f"TensorRT {self.name}"


TENSORRT_8 = Release(
    version=(8, 6),
    weak_typing=True,
    strong_typing=False,
    highest_opset=17,
    types=_TYPES_OF_8,
    # The traces of BERT and ViT show GELU as a kernel of its own, each residual in the norm's, and no copy
    # between BERT's projections and its attention.
    fusion=FusionRules(product_takes_any_activation=False, product_takes_residual=False, attention_splits_heads=True),
    kernels=KernelRules(products_merge_rows=False, quantized_regions_take_fp16=False, int8_activated_group=32),
)
# JetPack 6 has 10.3, so what is written for 10 must suit that one.
TENSORRT_10 = Release(version=(10, 3), weak_typing=True, strong_typing=True, highest_opset=20, types=_TYPES_OF_10)
TENSORRT_10_8 = replace(TENSORRT_10, version=(10, 8), types=_TYPES_OF_10 | {DType.FP4})
TENSORRT_10_15 = replace(TENSORRT_10_8, version=(10, 15), highest_opset=24)
TENSORRT_11 = Release(
    version=(11, 0), weak_typing=False, strong_typing=True, highest_opset=24, types=_TYPES_OF_10 | {DType.FP4}
)
# In encoder_base-fp16-b32-rtx, only the product before the GELU has its bias.
TENSORRT_RTX = replace(
    TENSORRT_11,
    version=(1, 6),
    rtx=True,
    fusion=FusionRules(product_keeps_affine_tail=False),
    # It fails to build an INT8 convolution, for SM86 and SM89.
    kernels=KernelRules(int8_convolutions=False, convolutions_take_any_tail=True),
)
DEFAULT_RELEASE = TENSORRT_10

_RELEASES = (TENSORRT_8, TENSORRT_10, TENSORRT_10_8, TENSORRT_10_15, TENSORRT_11)  # in order
_BY_MAJOR = {release.version[0]: release for release in (TENSORRT_8, TENSORRT_10, TENSORRT_11)}
ReleaseSource = Release | str | int | float


def find_release(source: ReleaseSource) -> Release:
    """From `8`, `10.3`, a whole version such as `10.3.0.30`, or `rtx`."""
    if isinstance(source, Release):
        return source
    text = str(source).strip().lower()
    if text == "rtx":
        return TENSORRT_RTX
    numbers = re.fullmatch(r"(\d{1,2})(?:\.(\d{1,2})(?:\.\d+)*|\.x)?", text)
    if numbers is None or int(numbers[1]) not in _BY_MAJOR:
        raise RooflineError(f"--tensorrt takes 8, 10 or 11, a version such as 10.3, or rtx, not {source}.")
    release = _BY_MAJOR[int(numbers[1])]
    if numbers[2] is None:
        return release
    version = int(numbers[1]), int(numbers[2])
    for known in _RELEASES:  # the latest that is not past it
        if release.version < known.version <= version:
            release = known
    return replace(release, version=version)
