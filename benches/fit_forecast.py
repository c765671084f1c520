"""Fits the forecast's constants and writes hardware/architectures/: python -m benches.fit_forecast

Hopper's are fitted to the suite's kernels and to the H100's engines, once for each TensorRT. The others start from
those, and are fitted to published timings. `roofline/fitting/fit.py` has the method.
"""

import json
import math
from collections import Counter
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from benches import kernel_table
from benches.engines import ROOT, all_engines, architecture, pairs
from roofline.cost.interval import launch_share
from roofline.cost.roofs import predicted_run
from roofline.fitting.fit import FROM_TIMES, OF_HOPPER, Timing, fit, with_traffic
from roofline.fitting.timings import layer_timings
from roofline.target.constants import Constants
from roofline.target.target import load_target

LEFT_OUT = ROOT / "benches/recorded/left_out.json"
CHECKED_FAMILIES = ("convnext", "yolo")  # benches/checks.py has these, so Hopper's fit leaves them out
H100_START = replace(Constants(), launch_us=0.79, warp_rate=0.7, multicast=1.7)  # the launch is `hw probe`'s
# TensorRT 10 was never timed here. It has 8.6's library of kernels, and generates the others as TensorRT-RTX does.
GENERATED = ("reducing_us", "lookup_us", "normalizing", "streaming")
# Shares of the matrix rate, which on Hopper are of faster kernels than any other chip has.
OF_MATRIX_RATE = ("conv", "conv_int8", "conv_fp32", "matmul", "matmul_int8", "matmul_fp8", "attention", *OF_HOPPER)
# Whole engines' times say little of these. A fit to them hides other errors here, and so changes what limits a layer.
FROM_TRACES = ("streaming", "normalizing", "pooling", "resizing", "copying", "reformat", "reformat_stem", "converting")
KERNEL_PULL, PUBLISHED_PULL = 0.01, 0.05
SUITE_WEIGHTS = {"8.6": 1.0, "rtx": 0.25}  # of each graph, so that a release's suite counts about as its engines do
GRADE_WEIGHTS = {"A": 1.0, "B": 0.5, "C": 0.25}
FOLDS = 4
FEWEST_PAIRS = 10  # an architecture with fewer takes the range of gains of all
# The H100 and the A100 have L2 in two halves, and a line that both need is held twice. Smaller chips have one L2.
UNDIVIDED_L2 = 1.0


def waits_for_host(engine):
    """MMDeploy synchronises each run, and even a ShuffleNet takes it 1.1 ms. Times near that say nothing of the GPU."""
    return "mmdeploy" in engine.source and engine.latency_ms < 2


def hand_built(engine):
    """NVIDIA's own BERT is made of plugins, and is faster than any export."""
    return engine.family == "encoder" and not engine.files


def target_of(engine, constants, releases):
    return replace(engine.target, hardware=replace(engine.target.hardware, forecast=constants, releases=releases))


def timings_of(engines, constants, releases):
    """Plans are made under these constants. Many engines of one family and source count about as much as a few."""
    alike = Counter((e.family, e.source if not e.files else "", e.hw) for e in engines)
    targets, timings = {}, []
    for e in engines:
        target = targets.setdefault((e.hw, e.target.tensorrt), target_of(e, constants, releases))
        weight = GRADE_WEIGHTS[e.grade] * min(1, math.sqrt(3 / alike[e.family, e.source if not e.files else "", e.hw]))
        weight *= 0.1 if hand_built(e) else 1
        timings.append(
            Timing(target, with_traffic(e.layers(target), target), e.graph_ms, weight * (2 if e.files else 1))
        )
        timings += layer_timings(e.timed_layers, target, weight * (1 if e.source == "traced" else 0.5))
    return timings


class Miss(NamedTuple):
    error: float  # the forecast over the measured time, less 1
    launch_share: float


def miss(engine, constants, releases):
    target = target_of(engine, constants, releases)
    run = predicted_run(engine.precision, engine.layers(target), target)
    return Miss(run.forecast_ms / engine.graph_ms - 1, launch_share(run.layers))


def suite_timings(release):
    target = load_target("h100", release)
    target = replace(target, hardware=replace(target.hardware, forecast=H100_START, releases={}))
    graphs = [timed for (_, tensorrt), timed in kernel_table.read().items() if tensorrt == release]
    return [timing for timed in graphs for timing in layer_timings(timed, target, SUITE_WEIGHTS[release])]


def hopper_folds(release):
    """The engines to fit to, and those left out, for each fold of the families."""
    engines = [e for e in all_engines() if e.hw == "h100" and e.target.tensorrt.name == release]
    families = sorted({e.family for e in engines})
    usable = [e for e in engines if e.family not in CHECKED_FAMILIES]
    yield usable, []
    for fold in range(FOLDS):
        left_out = families[fold::FOLDS]
        yield [e for e in usable if e.family not in left_out], [e for e in engines if e.family in left_out]


def fit_kernels(suite, engines):
    names = [name for name in FROM_TIMES if name not in ("launch_us", "dram")]  # those two are probed
    return fit(suite + timings_of(engines, H100_START, {}), H100_START, names, KERNEL_PULL)


def fit_hopper(release):
    """Its constants, and each engine's error with its family left out."""
    suite, (whole, *folds) = suite_timings(release), hopper_folds(release)
    misses = {}
    for engines, left_out in folds:
        constants = fit_kernels(suite, engines)
        misses |= {engine: miss(engine, constants, {}) for engine in left_out}
    return fit_kernels(suite, whole[0]), misses


def fit_published(engines, start, releases):
    """A planned engine's layers depend on the constants. They are planned under those that the fit starts from."""
    names = [name for name in FROM_TIMES if name not in OF_HOPPER + FROM_TRACES]
    return fit(timings_of(engines, start, releases), start, names, PUBLISHED_PULL)


def fit_architecture(name, start, releases):
    """Its constants, and each engine's error with its source left out."""
    engines = [e for e in all_engines() if architecture(e) == name and not waits_for_host(e)]
    misses = {}
    for source in dict.fromkeys(e.source for e in engines):
        constants = fit_published([e for e in engines if e.source != source], start, releases)
        misses |= {e: miss(e, constants, releases) for e in engines if e.source == source}
    return fit_published(engines, start, releases), misses


def quantile_line(ratios, shares, weights, quantile):
    """The ends, at shares of 0 and of 1, of the line that this quantile of the ratios lies under."""
    ends = np.arange(0.4, 1.005, 0.01) if quantile < 0.5 else np.arange(1, 2.5, 0.01)
    first, last = (each.reshape(-1, 1) for each in np.meshgrid(ends, ends))
    above = np.array(ratios) - first * (1 - np.array(shares)) - last * np.array(shares)
    # No line is nearer to 1 for launches than for work, or a few small models could promise a precision they lack.
    costs = (
        np.maximum(quantile * above, (quantile - 1) * above) @ weights + 1e9 * (abs(last - 1) < abs(first - 1)).ravel()
    )
    return float(first[costs.argmin(), 0]), float(last[costs.argmin(), 0])


def ranges(ratios, misses, names):
    """`ratios` are by engine, and many of one family and source count as a few. `names` are of the four ends."""
    alike = Counter((engine.source, engine.family) for engine in ratios)
    weights = np.array([1 / math.sqrt(alike[engine.source, engine.family]) for engine in ratios])
    shares = [misses[engine].launch_share for engine in ratios]
    ends = [end for quantile in (0.1, 0.9) for end in quantile_line(list(ratios.values()), shares, weights, quantile)]
    return dict(zip(names.split(), ends))


def time_ranges(misses):
    """The multiples of a forecast between which four timings in five fell."""
    ratios = {engine: 1 / (1 + each.error) for engine, each in misses.items() if not hand_built(engine)}
    return ranges(ratios, misses, "low launch_low high launch_high")


def gain_ranges(misses):
    """Likewise, of each pair's measured gain from INT8 over its forecast one."""
    found = pairs([engine for engine in misses if not hand_built(engine)])
    ratios = {int8: (1 + misses[int8].error) / (1 + misses[fp16].error) for fp16, int8 in found}
    of_fp16 = {int8: misses[fp16] for fp16, int8 in found}
    return ranges(ratios, of_fp16, "gain_low launch_gain_low gain_high launch_gain_high")


def factors(own, base):
    ratios = {name: round(getattr(own, name) / getattr(base, name), 3) for name in asdict(base)}
    return {name: ratio for name, ratio in ratios.items() if ratio != 1}


def write(name, comment, constants, releases):
    lines = [
        f"# {comment} by benches/fit_forecast.py.",
        "# roofline/target/constants.py says what each constant means.",
        "[forecast]",
    ]
    lines += [f"{key} = {float(f'{value:.3g}'):g}" for key, value in asdict(constants).items()]
    for generation, ratios in releases.items():
        lines += ["", f"[releases.{generation}]  # factors on those, for this TensorRT"]
        lines += [f"{key} = {ratio:g}" for key, ratio in ratios.items()]
    (ROOT / f"hardware/architectures/{name}.toml").write_text("\n".join(lines) + "\n")


def starting_point(fitted):
    """From Hopper's fits: its constants for TensorRT 10, the factors for 8, and where other architectures start."""
    hopper = replace(fitted["8.6"], **{name: getattr(fitted["rtx"], name) for name in GENERATED})
    start = replace(hopper, **{name: getattr(Constants(), name) for name in OF_MATRIX_RATE})
    return hopper, {"8": factors(fitted["8.6"], hopper)}, start


def fit_others(fitted, left_out):
    _, releases, start = starting_point(fitted)
    fitted["ampere"], left_out["ampere"] = fit_architecture("ampere", start, releases)
    fitted["default"] = borrowed = replace(fitted["ampere"], l2_usable=UNDIVIDED_L2)
    for name in ("turing", "orin"):
        fitted[name], left_out[name] = fit_architecture(name, borrowed, releases)
    fitted["ada"] = fit_published([e for e in all_engines() if architecture(e) == "ada"], borrowed, releases)


def borrowed_ranges(constants, releases):
    """From Ampere's constants on every other architecture."""
    others = [e for e in all_engines() if architecture(e) != "ampere" and e.hw != "h200" and not waits_for_host(e)]
    found = time_ranges({engine: miss(engine, constants, releases) for engine in others})
    low, high = ((found[end] + found[f"launch_{end}"]) / 2 for end in ("low", "high"))
    found |= {"low": low, "high": high}
    return found, {"untimed_low": low, "untimed_high": high}


def write_all(fitted, left_out):
    hopper, releases, _ = starting_point(fitted)
    borrowed, untimed = borrowed_ranges(fitted["default"], releases)
    all_gains = gain_ranges({engine: each for misses in left_out.values() for engine, each in misses.items()})
    on_hopper = left_out["8.6"] | left_out["rtx"]
    common = untimed | gain_ranges(on_hopper)
    hopper = replace(hopper, **common, **time_ranges(on_hopper))
    own = {
        generation: factors(replace(fitted[release], **common, **time_ranges(left_out[release])), hopper)
        for generation, release in (("8", "8.6"), ("rtx", "rtx"))
    }
    write("hopper", "Fitted to the H100's kernels and engines", hopper, own)

    # One architecture has too few sources for a range of times of its own, so these share one.
    published = untimed | time_ranges(left_out["ampere"] | left_out["turing"] | left_out["orin"])
    for name in ("ampere", "turing", "orin"):
        has_pairs = len(pairs([engine for engine in left_out[name] if not hand_built(engine)])) >= FEWEST_PAIRS
        constants = replace(fitted[name], **published, **(gain_ranges(left_out[name]) if has_pairs else all_gains))
        write(name, f"Fitted to {len(left_out[name])} timings", constants, releases)
    widest = borrowed | untimed | all_gains
    write("ada", "Fitted to the timings of one model", replace(fitted["ada"], **widest), releases)
    for name in ("blackwell", "default"):
        write(name, "No timings of its own. Copied from Ampere", replace(fitted["default"], **widest), releases)

    rows = [
        {"hw": e.hw, "name": e.name, "source": e.source, "rtx": e.target.tensorrt.rtx, "error": round(each.error, 4)}
        for misses in left_out.values()
        for e, each in misses.items()
    ]
    LEFT_OUT.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def main():
    fitted, left_out = {}, {}
    for release in SUITE_WEIGHTS:
        fitted[release], left_out[release] = fit_hopper(release)
    fit_others(fitted, left_out)
    write_all(fitted, left_out)


if __name__ == "__main__":
    main()
