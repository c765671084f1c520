"""The forecast's constants. `benches/fit_forecast.py` fits them for each file in `hardware/architectures/`.

The defaults are round, physically plausible values, and the fit's starting point. Times inside a kernel are at a clock
of 1.5 GHz, and follow the device's.
"""

from dataclasses import dataclass

REFERENCE_MHZ = 1500


@dataclass(frozen=True)
class Constants:
    # Fixed costs.
    launch_us: float = 1.0  # of an empty kernel in a CUDA graph. `hw probe` measures it
    latency_us: float = 1.0  # any kernel's first load and last store
    ramp_us: float = 1.0  # more, to fill and drain the whole GPU, which a tiny kernel does not
    pipeline_us: float = 1.5  # more, for a tensor-core kernel to fill and drain
    reducing_us: float = 0.7  # more, for a kernel whose threads share a sum
    scaling_us: float = 0.5  # more, for one that works in 8 bits
    lookup_us: float = 5.0  # more, for one that looks up embeddings
    split_us: float = 2.0  # more, to add up a product that was split along its depth

    # Shares of the sustained matrix rate that each kind of kernel reaches in its main loop, if its operands are there.
    conv: float = 1.0
    conv_int8: float = 0.9
    conv_fp32: float = 1.0
    matmul: float = 1.0
    matmul_int8: float = 0.9
    matmul_fp8: float = 0.9
    stem: float = 0.5  # up to four input channels
    stem_int8: float = 0.5
    grouped: float = 0.7
    attention: float = 0.7

    # Hopper's fastest kernels work in groups of warps, and load tiles for several SMs at once. Elsewhere these are 1.
    warp_rate: float = 1.0  # the share of the rates above that its other kernels reach
    multicast: float = 1.0  # how many times as fast the fastest load their tiles
    setup_us: float = 1.0  # and their further fixed cost

    tile_depth: float = 48.0  # setting up and writing out a tile costs as much as this many steps along K
    step_ns: float = 2.5  # the least time for each 16 bits along K, however few tiles there are
    stem_tap_ns: float = 100.0  # likewise for each tap of a few-channel kernel
    patch_tap_ns: float = 200.0  # and for each wave of the general kernel that embeds patches
    key_ns: float = 10.0  # and for each key of an attention
    sweep_ns: float = 100.0  # and for each row of a square map that is pooled whole
    off_line: float = 1.3  # how many times as long a tile takes to load rows that are no multiple of 128 bytes
    unaligned: float = 2.0  # and rows that are no multiple of 8 values
    odd_channels: float = 1.0  # the same for a convolution, unless its channels are padded

    # Shares of the CUDA cores' FP32 rate.
    depthwise: float = 0.12
    depthwise_int8: float = 0.3
    window: float = 0.05  # each tap of a pooling
    vector: float = 0.3
    epilogue: float = 0.03  # an exp or erf after a product, counted as one FLOP
    requantizing: float = 0.1  # each result of an 8-bit product, likewise
    widening: float = 0.3  # each weight that is stored narrower than it is multiplied, likewise
    softmax: float = 0.03  # each score of an attention, likewise
    masking: float = 0.03  # and again, where a mask or a bias is added to it

    # Shares of L2's bandwidth at which each kind of kernel passes its tensors through.
    loading: float = 1.0  # the tiles of a product
    sm_loading: float = 1.5  # and those of one SM, of its part of that bandwidth, while the others idle
    contracting: float = 0.7  # what a product writes, and its residual
    streaming: float = 0.6  # pointwise and generated kernels
    normalizing: float = 0.5
    pooling: float = 0.5  # and depthwise windows
    resizing: float = 0.5
    copying: float = 0.3  # parts of feature maps, for a Concat or a Slice
    shuffling: float = 0.15  # a feature map's Transpose
    reformat: float = 0.4
    reformat_stem: float = 0.3  # of an image with up to four channels
    converting: float = 0.7  # a further factor where such a kernel converts each value to or from 8 bits

    dram: float = 1.0  # the share of the sustained bandwidth that kernels reach
    l2_speedup: float = 1.0  # L2's bandwidth is at least this many times DRAM's
    # These two are fitted to the GPU's counters, and not to times.
    l2_usable: float = 0.6  # half of a tensor is gone from L2 once this share of L2's size has passed through
    written_back: float = 0.2  # the share of a result that reaches DRAM even where all of it fits in L2

    # Four timings in five were between these multiples of their forecast, on models that the fit had not seen.
    low: float = 0.7
    high: float = 1.4
    # The same for the part of a forecast that is kernels' fixed cost, which differs more from one host to the next.
    launch_low: float = 0.6
    launch_high: float = 1.6
    # The same where one architecture's constants stood in for another's. It serves for kinds of layer never timed.
    untimed_low: float = 0.6
    untimed_high: float = 1.6
    # Likewise for INT8's gain over FP16, in which much of the error cancels.
    gain_low: float = 0.8
    gain_high: float = 1.2
    launch_gain_low: float = 0.7
    launch_gain_high: float = 1.3
