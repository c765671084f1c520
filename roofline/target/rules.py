"""TensorRT's habits, as data. A `Release` has one set of each, and changes the fields in which it differs.

A recording is named by its folder, under `benches/recorded/` or in the reference data.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StemPool:
    """An INT8 kernel for a first convolution together with the MaxPool after it."""

    channels: int  # at most
    window: tuple[int, ...]
    stride: tuple[int, ...]
    pool_window: tuple[int, ...]
    pool_stride: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class FusionRules:
    # The sizes of a head for which attention is one kernel. NVIDIA's developer guide, at 10.4.
    attention_heads: range = range(16, 257, 8)
    int8_attention_heads: tuple[int, ...] = (16, 32, 64)
    int8_attention_tokens: int = 512
    # Otherwise each Transpose that splits Q, K or V into heads is a kernel, as in encoder_base-fp16-b32-rtx.
    attention_splits_heads: bool = False
    # The pointwise nodes that a product takes after it. NVIDIA states no limit; a written-out GELU with a bias has 9.
    epilogue_nodes: int = 24
    # Otherwise a depthwise kernel takes only a scale, Relu or Clip. efficientnet_b0-fp16-b32 has its SiLU apart.
    depthwise_takes_any_activation: bool = False
    # Otherwise a matrix product takes only its bias, Relu or Clip.
    product_takes_any_activation: bool = True
    # Otherwise a product's residual Add goes with the norm that reads it.
    product_takes_residual: bool = True
    # Otherwise a product leaves its bias and residual to a norm or a copy that follows, which runs anyway.
    product_keeps_affine_tail: bool = True
    # Like products of one input run as one, as Q, K and V do in encoder_base-fp16-b32-rtx and two convolutions do in
    # yolo-fp16-b1.
    merges_products: bool = True
    merges_convolutions: bool = True
    most_merged_convolutions: int = 8  # the heads of a100-centerpoint run eight to a layer
    # The ConvActPool layer of resnet50_residual_qdq-int8-b32. No other window was seen with it.
    stem_pool: StemPool | None = StemPool(
        channels=4, window=(7, 7), stride=(2, 2), pool_window=(3, 3), pool_stride=(2, 2)
    )


@dataclass(frozen=True, kw_only=True)
class KernelRules:
    """Which kernels exist."""

    # Otherwise a first, grouped or 1-D convolution takes only a Relu or Clip, and so do Hopper's fastest kernels, which
    # take no residual either. From the suite's images and signals.
    convolutions_take_any_tail: bool = False
    # Otherwise a product on four axes runs as one for each row of the map, as in convnext_tiny-fp16-b8.
    products_merge_rows: bool = True
    # Otherwise all that is generated around quantized products is FP32, and attention is not fused, as in
    # encoder_base_qdq-int8-b32.
    quantized_regions_take_fp16: bool = True
    int8_convolutions: bool = True
    # A grouped convolution with more than a Relu after it needs groups in multiples of this. 8.6 failed to build the
    # suite's images-int8-10, with groups of 48 and a SiLU.
    int8_activated_group: int = 1
    # A larger depthwise window runs in float, whatever its Q/DQ: the 7x7 of convnext-int8-b16.
    int8_depthwise_taps: int = 25
    # An FP8 convolution is dense, with a window up to this and channels in multiples of this. From ModelOpt's rules
    # for what to quantize; never recorded.
    fp8_conv_taps: int = 32
    fp8_conv_channels: int = 16
