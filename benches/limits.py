"""The forecast limits and DRAM traffic against the GPU's counters, and the gain on an H200: python -m benches.limits

Each counted engine is judged twice with its counters withheld: from its graph alone, and from its trace.
"""

import functools
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import roofline
from benches.engines import all_engines
from roofline.terms import Limit


@functools.cache
def analysed(engine, hw=None, profile=None):
    options = {"precision": engine.precision, "shapes": engine.sizes.shapes, "tensorrt": engine.tensorrt}
    return roofline.analyze(engine.model, hw or engine.hw, profile=profile, **options)


def without_counters(engine):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(engine.files[0], Path(folder, "run"), ignore=shutil.ignore_patterns("ncu.*"))
        return analysed(engine, profile=copy).runs[0]


def limit_pairs(counted, forecast):
    """The counted time by (counted limit, forecast limit). Layers are paired by a node, and reformats by their size."""
    by_node = {node: layer for layer in forecast.kernels() for node in layer.nodes}
    reformats = [layer for layer in forecast.layers if layer.kind == "overhead"]
    times = Counter()
    for index, layer in enumerate(counted.layers):
        if not layer.ms or layer.limit is None:
            continue
        if forecast.source == "measured" and len(forecast.layers) == len(counted.layers):
            twin = forecast.layers[index]
        elif layer.kind == "kernel" and layer.lead in by_node:
            twin = by_node[layer.lead]
        else:
            twin = next((other for other in reformats if other.bytes == layer.bytes), None)
        times[layer.limit, twin.limit if twin else None] += layer.ms
    return times


def agreement(times):
    """On whether DRAM is the limit; the share of DRAM-limited time that was found; and on the very limit."""
    total = sum(times.values())
    on_dram = sum(ms for (true, ours), ms in times.items() if (true == Limit.DRAM) == (ours == Limit.DRAM))
    dram = sum(ms for (true, _), ms in times.items() if true == Limit.DRAM)
    same = sum(ms for (true, ours), ms in times.items() if true == ours)
    return on_dram / total, dram / total, times[Limit.DRAM, Limit.DRAM] / total, same / total


def counted_engines():
    return [engine for engine in all_engines() if engine.files and any(engine.files[0].glob("ncu.*"))]


def limits_table(engines):
    print("| Engine | DRAM-limited | Agrees on DRAM: graph, trace | On the limit | DRAM bytes: forecast, `bytes` |")
    print("|---|--:|--:|--:|--:|")
    scores, pooled, offs = {"graph": [], "trace": []}, {"graph": Counter(), "trace": Counter()}, []
    for engine in engines:
        counted = analysed(engine, profile=engine.files[0]).runs[0]
        runs = {"graph": analysed(engine).runs[0], "trace": without_counters(engine)}
        for name, run in runs.items():
            times = limit_pairs(counted, run)
            scores[name].append(agreement(times))
            pooled[name].update({pair: ms / sum(times.values()) for pair, ms in times.items()})
        true_bytes = sum(layer.dram_bytes or 0 for layer in counted.layers)
        offs.append(sum(layer.dram_bytes for layer in runs["graph"].layers) / true_bytes - 1)
        graph, trace = scores["graph"][-1], scores["trace"][-1]
        print(
            f"| {engine.name} | {graph[1]:.0%} | {graph[0]:.0%}, {trace[0]:.0%} | {graph[3]:.0%}, {trace[3]:.0%} "
            f"| {offs[-1]:+.0%}, {sum(layer.bytes for layer in runs['graph'].layers) / true_bytes:.1f}x |"
        )
    for name, found in scores.items():
        agrees, dram, recalled, same = np.array(found).T
        print(
            f"\nFrom the {name}: agrees on DRAM for {agrees.mean():.1%} of the time ({agrees.min():.0%} at worst), "
            f"finds {recalled.sum() / (dram.sum() or 1):.0%} of DRAM-limited time, same limit for {same.mean():.0%}."
        )
        for limit in Limit:
            row = {ours: share for (true, ours), share in pooled[name].items() if true == limit}
            if total := sum(row.values()):
                called = ", ".join(f"{ours} {share / total:.0%}" for ours, share in Counter(row).most_common(3))
                print(f"  counted {limit}, {total / len(found):.0%} of the time: {called}")
    print(f"\nDRAM bytes: {np.mean(np.abs(offs)):.1%} off on average, {min(offs):+.0%} to {max(offs):+.0%}.")


def h200_table():
    print("\n| Engine | Gain on an H200 | Forecast | Headline on the H100 |\n|---|--:|--:|---|")
    for engine in (engine for engine in all_engines() if engine.hw == "h200"):
        twins = [e for e in all_engines() if (e.hw, e.name, e.tensorrt) == ("h100", engine.name, engine.tensorrt)]
        if twins:
            before, after = analysed(engine, "h100"), analysed(engine, "h200")
            gain, forecast = twins[-1].latency_ms / engine.latency_ms, before.runs[0].ms / after.runs[0].ms
            print(f"| {engine.name} | {gain:.2f} | {forecast:.2f} | {before.advice.verdict[0].partition(':')[0]} |")


if __name__ == "__main__":
    limits_table(counted_engines())
    h200_table()
