"""Fits the repairs to the samples that calibrate, and keeps those that help on samples that pick the plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from roofline.ir import Array
from roofline.layers.placement import Placement
from roofline.quantization.calibration import REPAIRED_FORMAT, Calibration, Repairs
from roofline.quantization.calibrator import Calibrator
from roofline.quantization.check import Comparison
from roofline.quantization.histogram import Histogram
from roofline.rewrite.channels import Stream, rescaled
from roofline.rewrite.editable import Editable, stored_operand
from roofline.rewrite.qdq import channel_axis
from roofline.rewrite.rounding import packed_moves
from roofline.rewrite.shifts import find_shifts

_CLEARLY = 0.5  # of the loss with no repair. Where all together leave more, each is tried without the others.

Judged = Callable[[Calibration], Comparison]  # gives the fastest plan's loss


def best_repaired(calibrator: Calibrator, fastest: Placement, judged: Judged) -> Calibration:
    """Or the plain one, if no repair lowers the fastest plan's loss."""
    own = replace(calibrator.plain, sensitivity=calibrator.sensitivity(calibrator.plain.limits))
    plain = judged(own)
    trials = [(plain, own)]
    for rescaling, rounding in ((True, True), (False, True), (True, False)):
        calibration = _repaired(calibrator, fastest, rescaling=rescaling, rounding=rounding)
        if calibration.is_repaired and all(calibration.repairs != each.repairs for _, each in trials):
            trials.append((judged(calibration), calibration))
        if trials[-1][0].typical < _CLEARLY * plain.typical:
            break
    # Chance, or a few layers that will move back anyway, can hide what a repair does. The estimates then decide.
    lowest = min((comparison for comparison, _ in trials), key=lambda comparison: comparison.typical)
    tied = [trial for trial in trials if not trial[0].is_worse(lowest)]
    least, best = min(tied, key=lambda trial: sum(trial[1].sensitivity.values()))
    if best is own:
        return best
    return replace(best, repairs=replace(best.repairs, losses=(plain.loss, least.loss)))


def _repaired(calibrator: Calibrator, fastest: Placement, *, rescaling: bool, rounding: bool) -> Calibration:
    """A shift changes ranges as rescaling does, so the two go together."""
    shifts = find_shifts(calibrator.model, fastest) if rescaling else []
    rounded = [name for name in calibrator.moments if rounding and (name, 1) in fastest.weights]
    calibrator.balance.start({calibrator.tensors[edge] for shift in shifts for edge in shift.edges}, rounded)
    streams = [stream for stream in calibrator.streams if rescaling and calibrator.is_useful(stream, fastest)]
    changes, quantized = [], {calibrator.tensors[edge] for edge in fastest.activations}
    for done, stream in enumerate(streams, 1):
        calibrator.checker.progress(f"Balancing channels: {done} of {len(streams)}")
        if (factors := calibrator.balance.rescale(stream, quantized)) is not None:
            changes.append((stream, factors.tolist()))
    ranges = calibrator.found.ranges(_divisors(calibrator, [each for each in changes if not each[0].needs_mul]))
    limits = calibrator.limits(
        calibrator.found.ranges(calibrator.balance.divisors), _rescaled_histograms(calibrator, changes)
    )
    repairs = Repairs(
        factors={stream.name: factors for stream, factors in changes},
        shifts=bool(shifts),
        moves=_moves(calibrator, rescaled(calibrator.model, changes), rounded),
        own_limits=calibrator.plain.limits,
        own_ranges=calibrator.plain.ranges if changes else {},
    )
    found = replace(calibrator.plain, limits=limits, ranges=ranges, sensitivity=calibrator.losses(limits))
    return replace(found, format=REPAIRED_FORMAT, repairs=repairs)


def _moves(calibrator: Calibrator, model: Editable, names: Collection[str]) -> dict[str, bytes]:
    moves: dict[str, bytes] = {}
    for node in model.graph:
        if (name := node.name or "") in names and (tensor := stored_operand(node, 1)) is not None:
            calibrator.checker.progress(f"Rounding weights: {len(moves) + 1} of {len(names)}")
            weight, divisors = tensor.numpy(), calibrator.balance.divisors[calibrator.tensors[name, 0]]
            moves[name] = packed_moves(weight, channel_axis(node), calibrator.moments[name].steps(weight, divisors))
    return moves


def _rescaled_histograms(calibrator: Calibrator, changes: Sequence[tuple[Stream, list[float]]]) -> dict[str, Histogram]:
    changed = {name: Histogram() for stream, _ in changes for name in stream.axes if name in calibrator.histograms}

    def observe(name: str, values: Array) -> None:
        changed[name].add(np.moveaxis(values, calibrator.subject.axes[name], -1) / calibrator.balance.divisors[name])

    if changed:
        calibrator.run_samples((), {name: [partial(observe, name)] for name in changed})
    return calibrator.histograms | changed


def _divisors(calibrator: Calibrator, changes: Sequence[tuple[Stream, list[float]]]) -> dict[str, Array]:
    divisors: dict[str, Array] = {}
    for stream, factors in changes:
        for name, start in stream.spans:
            if name in calibrator.found.lows:
                each = divisors.setdefault(name, np.ones(len(calibrator.found.lows[name])))
                each[start : start + stream.width] *= factors
    return divisors
