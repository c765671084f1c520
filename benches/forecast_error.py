"""How far the forecast is from real timings, from the graph alone: python -m benches.forecast_error

Prints the tables of docs/benchmarks.md, and writes benches/recorded/forecast_error.json for plots/draw.py.
The left-out errors are those that benches/fit_forecast.py last found.
"""

import json
from collections import Counter

import numpy as np

from benches.engines import ROOT, all_engines, pairs
from benches.fit_forecast import LEFT_OUT, hand_built, waits_for_host
from roofline.cost.interval import gain_interval, launch_share
from roofline.cost.roofs import predicted_run
from roofline.grouping import grouped
from roofline.plan.planner import WORTHWHILE


def identity(engine):
    return engine.hw, engine.name, engine.source, engine.target.tensorrt.rtx


def group(engine):
    if engine.hw == "h200":
        return "h200, never fitted"
    if engine.hw == "h100":
        return f"h100, {engine.target.tensorrt}"
    device = engine.hw.split(":")[0].split("-")[0]
    if hand_built(engine):
        return f"{device}, hand-built BERT"
    return "t4, FP32" if (device, engine.precision) == ("t4", "fp32") else device


def spread(errors):
    return f"{np.mean(np.abs(errors)):.1%} ({min(errors):+.0%} to {max(errors):+.0%})" if errors else ""


def call(fp16, int8, errors, runs):
    """As the verdict would, with left-out forecasts."""
    gain = fp16.graph_ms / int8.graph_ms
    forecast = gain * (1 + errors[fp16]) / (1 + errors[int8])
    low, high = gain_interval(forecast, launch_share(runs[fp16].layers), int8.target.constants)
    if low <= 1 if forecast >= WORTHWHILE else high >= WORTHWHILE:
        return "too close to call"
    return "right" if (gain >= WORTHWHILE) == (forecast >= WORTHWHILE) else "wrong"


def is_inside(run, error):
    """Whether its time is in the range of a forecast that is this far off."""
    return run.forecast_low_ms <= run.forecast_ms / (1 + error) <= run.forecast_high_ms


def main():
    engines = [engine for engine in all_engines() if not waits_for_host(engine)]
    runs = {e: predicted_run(e.precision, e.layers(e.target), e.target) for e in engines}
    shipped = {e: run.forecast_ms / e.graph_ms - 1 for e, run in runs.items()}
    textbook = {e: run.roofline_ms / e.graph_ms - 1 for e, run in runs.items()}
    rows = {(r["hw"], r["name"], r["source"], r["rtx"]): r["error"] for r in json.loads(LEFT_OUT.read_text())}
    left_out = {e: rows[identity(e)] for e in engines if identity(e) in rows}

    print("| Engine | Group | Measured, ms | Error | Left out |\n|---|---|--:|--:|--:|")
    for e in engines:
        unseen = f"{left_out[e]:+.0%}" if e in left_out else ""
        print(f"| {e.name} | {group(e)} | {e.graph_ms:.3f} | {shipped[e]:+.0%} | {unseen} |")

    print("\n| Engines | Count | As shipped | Left out | Textbook roofline | In the likely range | Its width |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for alike in sorted(grouped(engines, group), key=lambda alike: group(alike[0])):
        errors = [spread([each[e] for e in alike if e in each]) for each in (shipped, left_out, textbook)]
        inside = sum(is_inside(runs[e], left_out.get(e, shipped[e])) for e in alike)
        width = np.median([runs[e].forecast_high_ms / runs[e].forecast_low_ms for e in alike])
        print(f"| {group(alike[0])} | {len(alike)} | {' | '.join(errors)} | {inside} | {width:.2f} |")

    calls = Counter(call(a, b, left_out, runs) for a, b in pairs(list(left_out)) if not hand_built(a))
    print(f"\nIs INT8 5% faster? Left out, of {calls.total()} pairs: {dict(calls)}")

    points = [
        {"name": e.name, "measured_ms": e.graph_ms, "error": off, "textbook": round(textbook[e], 4)}
        for e, off in left_out.items()
        if e.hw == "h100"
    ]
    (ROOT / "benches/recorded/forecast_error.json").write_text("[\n" + ",\n".join(map(json.dumps, points)) + "\n]\n")


if __name__ == "__main__":
    main()
