"""What limits a run: the headline, and the remedy for each limit that holds much of its time."""

from collections.abc import Iterator
from typing import NamedTuple

from roofline.advice.context import (
    NOTICEABLE,
    headline_time,
    moves_mostly_weights,
    names_of,
    subject,
    time_of,
)
from roofline.grouping import grouped
from roofline.ops.registry import MICROSOFT, spec_of
from roofline.opspec import Trait
from roofline.result.analysis import Finding, Gains, LayerResult, Run
from roofline.target.target import Target
from roofline.terms import LIMIT_NAMES, Family, Limit
from roofline.units import counted, rough_duration, scaled, speedup

_MAJORITY = 0.5
_CLEAR_MAJORITY = 0.6
_MUCH = 0.2  # of the time
# A layer at the edge of DRAM's limit has another close behind. The headline blames DRAM only if more of it would help.
_BANDWIDTH_HELPS = 1.15
STREAM_LAUNCH_MS = 0.0013  # a kernel launched on a stream costs this much more than in a graph (A100, H100)
_NO_SPARSITY = ("turing", "default")
_HEADLINES = {
    Limit.DRAM: "Memory bandwidth limits",
    Limit.L2: "The L2 cache limits",
    Limit.TENSOR: "The tensor cores limit",
    Limit.CUDA: "The CUDA cores limit",
    Limit.LAUNCH: "Launch cost limits",
    Limit.TILES: "Too little parallel work limits",
    Limit.PADDING: "Padding limits",
}


class _Remedy(NamedTuple):
    action: str
    reason: str


_FEWER_PASSES = _Remedy(
    "Make fewer passes over the activations",
    "Each norm, transpose, conversion or unfused operator reads and writes a whole tensor.",
)
_LESS_DEPTHWISE = _Remedy(
    "Cut the depthwise work: smaller windows, or fewer channels on large maps",
    "Depthwise convolutions do not use the tensor cores.",
)
_FEWER_LOADS = _Remedy(
    "Load less from L2: a narrower type, or smaller activations",
    "Each tile of a product loads its own operands from L2.",
)
_TENSOR_CORES = _Remedy(
    "Cut the products' work, or give them a type that tensor cores take",
    "Here the products run on the CUDA cores.",
)
_FEWER_SCORES = _Remedy(
    "Compute fewer attention scores: fewer tokens or heads", "An attention's softmax runs on the CUDA cores."
)
_SIMPLER_ACTIVATION = _Remedy(
    "Use Relu in place of SiLU or GELU", "A product waits while the CUDA cores compute its activation."
)
_WIDER_PRODUCTS = _Remedy(
    "Use fewer and wider layers, or smaller activations",
    "A product of few channels spends its time loading and storing values.",
)


def what_limits(run: Run, gains: Gains, whole: str = "this model") -> str:
    shares = run.limit_shares()
    time = f"{run.precision.upper()} takes {headline_time(run)}"
    of_it = "of its forecast" if run.measured_ms and not run.profiled_ms else "of it"
    unknown = shares.pop(None, 0.0)
    ranked = list(shares.items())
    if not ranked or unknown > ranked[0][1]:
        return f"What limits {whole} is not known: {time}, {unknown:.0%} {of_it} in layers whose work is unknown."
    limit, share = ranked[0]
    assert limit is not None
    basis = ""
    if run.counted:
        basis = ", by the GPU's counters" if run.fully_counted else ", partly by the GPU's counters"
    if share > _MAJORITY and limit == Limit.DRAM and gains.twice_bandwidth < _BANDWIDTH_HELPS:
        return (
            f"DRAM and the chip limit {whole} together: {time}, {share:.0%} {of_it} in layers that keep DRAM busy"
            f"{basis}, with another limit close behind."
        )
    if share > _MAJORITY:
        margin = "" if share > _CLEAR_MAJORITY else ", narrowly"
        return f"{_HEADLINES[limit]} {whole}{margin}: {time}, {share:.0%} {of_it} in layers with that limit{basis}."
    parts = ", ".join(f"{LIMIT_NAMES[limit]} {share:.0%}" for limit, share in ranked[:3] if limit and share >= 0.05)
    return f"No one thing limits {whole}: {time}, with these shares {of_it}{basis}: {parts}."


def opaque_time(run: Run) -> Iterator[str]:
    """Shares that rest on a forecast must not pass for measured ones."""
    regions = [region for region in run.regions() if region.measured_ms]
    share = sum(region.ms for region in regions) / (run.layers_ms or 1)
    if share > _MUCH:
        estimated = ", so the shares there are estimates" if any(region.parts for region in regions) else ""
        where = "one opaque region" if len(regions) == 1 else f"{len(regions):,} opaque regions"
        yield f"TensorRT timed {share:.0%} of it as {where}{estimated}."


def what_would_help(run: Run, gains: Gains) -> str:
    return (
        f"Twice the DRAM bandwidth would make {run.precision.upper()} {speedup(gains.twice_bandwidth)} as fast, "
        f"twice the tensor rate {speedup(gains.twice_tensor_rate)}, and no launch cost {speedup(gains.no_launch_cost)}."
    )


def remedies(run: Run, target: Target) -> Iterator[Finding]:
    layers = run.kernels()
    total = sum(layer.ms for layer in layers)
    for limits, remedy in (
        ((Limit.LAUNCH,), _for_launch),
        ((Limit.TILES,), _for_tiles),
        ((Limit.DRAM,), _for_dram),
        ((Limit.TENSOR,), _for_tensor_cores),
        ((Limit.CUDA, Limit.L2), _for_passes),
    ):
        held = [layer for layer in layers if layer.limit in limits and layer.demand]
        time = sum(layer.ms for layer in held)
        if time > _MUCH * total:
            yield from remedy(
                held, f"{counted(len(held), 'layer')} ({time / total:.0%} of {time_of(run)})", run, target
            )


def _for_launch(layers: list[LayerResult], these: str, run: Run, target: Target) -> Iterator[Finding]:
    yield Finding(
        topic="launch",
        action="Run it in a CUDA graph, and with a larger batch if you can",
        reason=f"In {these}, starting takes longer than the work, so INT8 gains nothing. The forecast and `measure` "
        "use a CUDA graph; this is the cost of going without.",
        saving_ms=len(run.kernels()) * STREAM_LAUNCH_MS,
        ceiling=True,
        layers=names_of(layers),
    )


def _for_tiles(layers: list[LayerResult], these: str, run: Run, target: Target) -> Iterator[Finding]:
    yield Finding(
        topic="tiles",
        action="Give the GPU more at once: a larger batch, or several streams",
        reason=f"In {these}, there are too few tiles for the {target.hardware.sms} SMs, so a faster chip would stand "
        "idle too. With all SMs busy, the time would come nearer the roofline.",
        saving_ms=sum(max(layer.ms - layer.roofline_ms, 0) for layer in layers),
        ceiling=True,
        layers=names_of(layers),
    )


def _for_dram(layers: list[LayerResult], these: str, run: Run, target: Target) -> Iterator[Finding]:
    rate = target.hardware.sustained_bandwidth_gbs * 1e6  # bytes a millisecond
    streaming = [layer for layer in layers if layer.macs and moves_mostly_weights(layer)]
    weights = sum(layer.weight_bytes for layer in streaming)
    if weights / rate > 5 * NOTICEABLE * run.ms:
        yield Finding(
            topic="batch",
            action="Use a larger batch, to reuse the weights",
            reason=f"Most of the DRAM traffic of {subject(streaming)} is {scaled(weights, 'B')} of weights, read once "
            "whatever the batch. Twice the batch halves that for each sample.",
            saving_ms=weights / rate / 2,
            ceiling=True,
            layers=names_of(streaming),
        )
    spilling = [layer for layer in layers if not moves_mostly_weights(layer)]
    spilled = sum(max((layer.dram_bytes or 0) - layer.weight_bytes, 0) for layer in spilling)
    if spilled / rate > 5 * NOTICEABLE * run.ms:
        cache = f"the {target.hardware.l2_mib:g} MiB of L2" if target.hardware.l2_mib else "a cache"
        yield Finding(
            topic="dram",
            action="Move fewer activations: a narrower type, or a smaller input",
            reason=f"The activations of {subject(spilling)} do not stay in {cache}, so {scaled(spilled, 'B')} of them "
            "cross DRAM. This is what halving that would save.",
            saving_ms=spilled / rate / 2,
            ceiling=True,
            layers=names_of(spilling),
        )


def _for_tensor_cores(layers: list[LayerResult], these: str, run: Run, target: Target) -> Iterator[Finding]:
    spare = sum(layer.compute_ms for layer in layers) / 2
    sparsity = target.hardware.architecture not in _NO_SPARSITY
    yield Finding(
        topic="sparsity" if sparsity else "operations",
        action="Cut operations: prune to 2:4 sparsity, or use fewer channels" if sparsity else "Cut operations",
        reason=f"The tensor cores limit {these}. Halving those {scaled(sum(x.flops for x in layers), 'FLOP')} "
        f"lowers the roofline by {rough_duration(spare)} at most.",
        saving_ms=spare,
        ceiling=True,
        layers=names_of(layers),
    )


def _for_passes(layers: list[LayerResult], these: str, run: Run, target: Target) -> Iterator[Finding]:
    """The chip holds layers back in several ways, each with its own remedy. The one that costs most leads."""
    groups = sorted(grouped(layers, _on_chip_remedy), key=lambda group: -sum(layer.ms for layer in group))
    least_ms = _MUCH * sum(layer.ms for layer in layers)
    costly = [group for group in groups if sum(layer.ms for layer in group) > least_ms] or groups[:1]
    found = [_on_chip_remedy(group[0]) for group in costly]
    spare_ms = sum(max(layer.ms - layer.roofline_ms, 0) if layer.macs else layer.ms for layer in costly[0])
    yield Finding(
        topic="passes",
        action=found[0].action,
        reason=f"The CUDA cores or L2 limit {these}, so faster DRAM or tensor cores would help little. "
        + " ".join(remedy.reason for remedy in found),
        saving_ms=spare_ms or None,
        ceiling=True,
        layers=names_of(layers),
    )


def _on_chip_remedy(layer: LayerResult) -> _Remedy:
    if not layer.macs:
        return _FEWER_PASSES
    if layer.family == Family.DEPTHWISE:
        return _LESS_DEPTHWISE
    if layer.limit == Limit.L2:
        return _FEWER_LOADS
    if layer.demand and not layer.demand.tensor_ms:
        return _TENSOR_CORES
    if layer.family == Family.ATTENTION:
        return _FEWER_SCORES
    costly = any(Trait.TRANSCENDENTAL in spec_of(op, domain).traits for op in layer.ops for domain in ("", MICROSOFT))
    return _SIMPLER_ACTIVATION if costly else _WIDER_PRODUCTS
