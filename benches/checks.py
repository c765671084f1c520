"""The forecast on whole engines that nothing was fitted to: python -m benches.checks

recorded/checks.tar.xz holds the graphs of benches/export_checks.py in models/, their engines' recordings in h100/ and
h200/, the folders that `hw calibrate` left on the H200 in calibration/, and the timed steps of benches/llm_graphs.py.
"""

import json

import numpy as np

from benches.recordings import CHECKS, placement_of, unpacked
from roofline.cost.roofs import predicted_run
from roofline.fitting.calibration import calibrate_from
from roofline.fitting.folder import BASE
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.target.target import load_target
from roofline.terms import DType
from roofline.variants import Variants
from roofline.work.count import count

RELEASES = ("8.6", "rtx")


def scores(gpu, hw, release):
    """By name: the measured time, and the run that is forecast from the graph and its placement alone."""
    found, target = {}, load_target(hw, release)
    for folder in sorted((unpacked(CHECKS) / gpu).iterdir()):
        if folder.name.endswith("-rtx") == (release == "rtx"):
            run = json.loads((folder / "run.json").read_text())
            variants = Variants(count(resolve(read_model(unpacked(CHECKS) / "models" / run["model"]), Sizes())))
            placement = placement_of(run)
            layers = variants.engine(target.tensorrt, DType.FP16, placement).layers(placement)
            found[folder.name] = run["latency_cuda_graph_ms"], predicted_run(run["precision"], layers, target)
    return found


def errors(scored):
    return {name: run.forecast_ms / ms - 1 for name, (ms, run) in scored.items()}


def summary(label, scored):
    off = np.array(list(errors(scored).values()))
    inside = sum(run.forecast_low_ms <= ms <= run.forecast_high_ms for ms, run in scored.values())
    width = np.median([run.forecast_high_ms / run.forecast_low_ms for _, run in scored.values()])
    spread = f"{np.abs(off).mean():.1%} ({off.min():+.0%} to {off.max():+.0%})"
    return f"| {label} | {len(off)} | {spread} | {sum(np.abs(off) <= 0.15)} | {inside} | {width:.2f} |"


def main():
    shipped = {(gpu, release): scores(gpu, gpu, release) for gpu in ("h100", "h200") for release in RELEASES}
    rows = [summary(f"{gpu}, {release}", scored) for (gpu, release), scored in shipped.items()]
    rows.append(summary("All", {(key, name): score for key in shipped for name, score in shipped[key].items()}))
    calibrated = {}
    for release in RELEASES:
        folder = unpacked(CHECKS) / "calibration" / release
        calibrated[release] = scores("h200", calibrate_from(folder).hardware, release)
        rows.append(summary(f"h200, {release}, before calibrating", scores("h200", folder / BASE, release)))
        rows.append(summary(f"h200, {release}, after", calibrated[release]))
    print("| Engines | Count | Mean error | Within 15% | In the likely range | Its width |")
    print("|---|--:|--:|--:|--:|--:|", *rows, sep="\n")

    print("\n| Engine | On the H100, ms | Error | On the H200 | There, calibrated |\n|---|--:|--:|--:|--:|")
    for release in RELEASES:
        columns = errors(shipped["h100", release]), errors(shipped["h200", release]), errors(calibrated[release])
        for name, (ms, _) in shipped["h100", release].items():
            cells = [f"{column[name]:+.0%}" if name in column else "" for column in columns]
            print(f"| {name} | {ms:.3f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
