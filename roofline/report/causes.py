"""What holds each layer back, as every report names, colours and explains it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from roofline.cost.gap import GapCause
from roofline.result.analysis import LayerResult
from roofline.terms import LIMIT_NAMES, Bound, Limit

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Cause:
    label: str
    colour: str
    meaning: str


# Okabe and Ito's palette, which stays distinct under colour blindness. Memory is blue, and arithmetic is orange.
_COLOURS = {
    Limit.DRAM: "#0072B2",
    Limit.L2: "#56B4E9",
    Limit.TENSOR: "#E69F00",
    Limit.CUDA: "#D55E00",
    Limit.LAUNCH: "#CC79A7",
    Limit.TILES: "#009E73",
    Limit.PADDING: "#B5A900",
}
_GREY = "#8A939D"
_MEANINGS = {
    Limit.DRAM: "It waits for DRAM, the GPU's main memory.",
    Limit.L2: "It waits for the L2 cache, so more DRAM bandwidth would not help.",
    Limit.TENSOR: "It waits for the tensor cores, which multiply matrices.",
    Limit.CUDA: "It waits for the CUDA cores, which do all the work that is not a matrix product.",
    Limit.LAUNCH: "It spends longer starting than working, so no roof holds it back.",
    Limit.TILES: "Its output splits into too few tiles to keep the whole GPU busy.",
    Limit.PADDING: "Over half of its work is on padding, as its channels are not aligned.",
}
CAUSES: dict[str, Cause] = {
    **{limit: Cause(LIMIT_NAMES[limit], colour, _MEANINGS[limit]) for limit, colour in _COLOURS.items()},
    Bound.BANDWIDTH: Cause("left of ridge", _COLOURS[Limit.DRAM], "Only its side of the ridge was saved."),
    Bound.COMPUTE: Cause("right of ridge", _COLOURS[Limit.TENSOR], "Only its side of the ridge was saved."),
    UNKNOWN: Cause(UNKNOWN, _GREY, "What it waits for is not known."),
}
GAP_CAUSES: dict[GapCause, Cause] = {
    GapCause.TENSOR_RATE: Cause(
        "Tensor cores below their peak",
        _COLOURS[Limit.TENSOR],
        "No kernel sustains the data sheet's rate, and tiles are part empty. Larger products come nearer.",
    ),
    GapCause.TILES: Cause(
        "Too few tiles", _COLOURS[Limit.TILES], "Much of the GPU stands idle. A larger batch wins this back."
    ),
    GapCause.PADDING: Cause(
        "Padded channels", _COLOURS[Limit.PADDING], "Work on zeros. Use multiples of 8 channels, or of 32 in INT8."
    ),
    GapCause.CUDA: Cause(
        "Work on the CUDA cores",
        _COLOURS[Limit.CUDA],
        "Activations, norms, loads and stores. Fewer passes and simpler activations win this back.",
    ),
    GapCause.L2: Cause(
        "Loads from L2", _COLOURS[Limit.L2], "Each tile loads its own operands. A narrower type wins some back."
    ),
    GapCause.DRAM_RATE: Cause(
        "DRAM below its peak", _COLOURS[Limit.DRAM], "It sustains less than the data sheet. Only fewer bytes help."
    ),
    GapCause.TRAFFIC: Cause(
        "Extra DRAM traffic", _COLOURS[Limit.DRAM], "More crosses DRAM than the tensors hold, as when they are padded."
    ),
    GapCause.CACHE: Cause(
        "Saved by the cache", _COLOURS[Limit.DRAM], "Some tensors stay in L2, where the roofline sends all to DRAM."
    ),
    GapCause.LAUNCH: Cause(
        "Starting kernels",
        _COLOURS[Limit.LAUNCH],
        "A fixed cost for each layer. Fewer layers win it back, and a larger batch shares it.",
    ),
    GapCause.OVERLAP: Cause(
        "Imperfect overlap", _GREY, "The roofline assumes that loads and arithmetic hide each other entirely."
    ),
    GapCause.CORRECTION: Cause("Corrections", _GREY, "The forecast is scaled to timings, for no one cause."),
    GapCause.UNKNOWN: Cause("Not broken down", _GREY, "What these layers ask of the GPU is not known."),
}


def cause_of(layer: LayerResult) -> str:
    """Its limit. A saved result may know only a layer's side of the ridge."""
    return layer.limit or layer.bound or UNKNOWN


def time_by_cause(layers: Iterable[LayerResult]) -> dict[str, float]:
    """In milliseconds, the largest first."""
    times: dict[str, float] = defaultdict(float)
    for layer in layers:
        times[cause_of(layer)] += layer.ms
    return {cause: ms for cause, ms in sorted(times.items(), key=lambda item: -item[1]) if ms}


def shares_by_cause(layers: Iterable[LayerResult]) -> dict[str, float]:
    times = time_by_cause(layers)
    return {cause: ms / sum(times.values()) for cause, ms in times.items()}
