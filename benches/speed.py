"""Processor time and peak memory of each command, and of onnx-tool: python -m benches.speed FOLDER

FOLDER receives the models, with real-size random weights. Install onnx-tool==1.0.1 in the same environment.
"""

import json
import lzma
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import onnx

from benches.blocks import Net
from benches.engines import EXPORTS, SHARED
from benches.process import run_process
from roofline.rewrite.load import open_model
from roofline.rewrite.save import save_model

ROOFLINE = [sys.executable, "-m", "roofline"]
RUNS = 5
PEER = """
import json, sys, numpy, onnx_tool
model = onnx_tool.Model(sys.argv[1])
shapes = json.loads(sys.argv[2])
model.graph.shape_infer({n: numpy.ones(s, numpy.int64 if len(s) == 2 else numpy.float32) for n, s in shapes.items()})
model.graph.profile()
model.graph.print_node_map()
"""
# Prints the time of one call, without the imports.
CALL = """
import time
from roofline import analyze, diff, llm, load, size, sweep, write_report
started = time.process_time()
{}
print(time.process_time() - started)
"""


class Case(NamedTuple):
    name: str
    arguments: str  # of the command
    call: str  # the same in Python
    runs: int = RUNS


def in_turns(commands, runs=RUNS):
    """The runs of each command. They take turns, so that a busy moment falls on all alike."""
    return list(zip(*[[run_process(command) for command in commands] for _ in range(runs)]))


def seconds(usages):
    return statistics.median(usage.seconds for usage in usages)


def mib(usages):
    return max(usage.mib for usage in usages)


def filled(source, folder):
    target = folder / source.name.removesuffix(".xz")
    if not target.exists():
        model = onnx.load_from_string(lzma.decompress(source.read_bytes())) if source.suffix == ".xz" else source
        save_model(open_model(model, allow_random=True), target)
    return target


def chain(nodes, folder, widths=(64,)):
    """Residual blocks of five nodes each, which the plan has to weigh as one connected region."""
    net = Net("chain", [8, 64, 28, 28])
    x = "input"
    for block in range(nodes // 5):
        inner = net.conv(x, widths[block % len(widths)], 3)
        x = net.op("Relu", net.op("Add", net.conv(inner, 64, 3, act=None), x))
    onnx.save(net.model(x), path := folder / f"chain{nodes}-{len(widths)}.onnx")
    return path


def against_the_peer(folder):
    truth = json.loads((SHARED / "models/truth.json").read_text())
    models = {
        name: (SHARED / "models" / truth[name]["file"], truth[name]["inputs"])
        for name in ("mobilenetv2", "resnet50", "bert_1gb", "deep_llama")
    }
    if (EXPORTS / "yolov8m.onnx").exists():
        models["yolov8m"] = EXPORTS / "yolov8m.onnx", {"input0": [1, 3, 640, 640]}
    print("| Model | `analyze` | onnx-tool | Ratio | Memory | onnx-tool's |\n|---|--:|--:|--:|--:|--:|")
    for name, (source, shapes) in models.items():
        path = filled(source, folder)
        options = [f"--shape={key}:{'x'.join(map(str, shape))}" for key, shape in shapes.items()]
        peer = [sys.executable, "-c", PEER, path, json.dumps(shapes)]
        ours, theirs = in_turns([[*ROOFLINE, "analyze", path, "--hw", "a100", *options], peer])
        print(
            f"| {name} | {seconds(ours):.2f} s | {seconds(theirs):.2f} s | {seconds(theirs) / seconds(ours):.1f}x | "
            f"{mib(ours):.0f} MiB | {mib(theirs):.0f} MiB |"
        )
    (floor,) = in_turns([[sys.executable, "-c", "import onnx"]])
    print(f"\nStarting Python and importing onnx takes {seconds(floor):.2f} s.")


def cases(folder):
    swin, engine = SHARED / "h100/models/swin_t.onnx", SHARED / "h100/tensorrt-rtx-1.6/swin_t-fp16-b8"
    config = Path(__file__).parent.parent / "examples/llama-3.1-8b.json"
    models = {"BERT-base": (SHARED / "models/bert_base.onnx", 128), "the Llama": (folder / "deep_llama.onnx", 64)}
    for name, (path, tokens) in models.items():
        saved, page, image = (folder / f"{path.stem}.{kind}" for kind in ("json", "html", "png"))
        model, dims = f"{path} --dim seq={tokens}", f"dims={{'seq': {tokens}}}"
        analysis = f"analyze('{path}', 'a100', {dims})"
        yield Case(f"`analyze`, {name}", f"analyze {model} --hw a100", analysis)
        yield Case(
            "with `--json --html`",
            f"analyze {model} --hw a100 --json {saved} --html {page}",
            f"write_report({analysis}, json='{saved}', html='{page}')",
        )
        yield Case(
            "`report --plot`", f"report {saved} --plot {image}", f"write_report(load('{saved}'), plot='{image}')"
        )
        yield Case("`diff`", f"diff {saved} {saved}", f"diff('{saved}', '{saved}')")
        yield Case(
            "`sweep`: 8 batches, 3 devices, 3 precisions",
            f"sweep {model} --hw t4,a100,orin --batch 1,2,4,8,16,32,64,128",
            f"sweep('{path}', ['t4', 'a100', 'orin'], batch=[2**n for n in range(8)], dims={{'seq': [{tokens}]}})",
        )
        yield Case("`size`, every device", f"size {model} --fps 30", f"size('{path}', fps=30, {dims})")
    yield Case(
        "`analyze --profile`, Swin-T, 190 rows",
        f"analyze {swin} --hw h100 --profile {engine}",
        f"analyze('{swin}', 'h100', profile='{engine}')",
    )
    yield Case(
        "`llm`, Llama 3.1 8B",
        f"llm {config} --hw h100 --prompt 2048 --generate 256",
        f"llm('{config}', 'h100', prompt=2048, generate=256)",
    )
    chains = {
        "`analyze`, one connected CNN of 1,600 nodes": chain(1600, folder),
        "16,000 nodes": chain(16_000, folder),
        "16,000 nodes, no two blocks alike": chain(16_000, folder, widths=range(8, 3208)),
        "160,000 nodes": chain(160_000, folder),
    }
    for name, path in chains.items():
        yield Case(name, f"analyze {path} --hw a100", f"analyze('{path}', 'a100')", runs=3)


def every_command(folder):
    print("\n| | Command | Memory | Python function |\n|---|--:|--:|--:|")
    for case in cases(folder):
        commands = [*ROOFLINE, *case.arguments.split()], [sys.executable, "-c", CALL.format(case.call)]
        whole, calls = in_turns(commands, case.runs)
        call = statistics.median(float(usage.output) for usage in calls)
        print(f"| {case.name} | {seconds(whole):.2f} s | {mib(whole):.0f} MiB | {call:.2f} s |", flush=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    against_the_peer(Path(sys.argv[1]))
    every_command(Path(sys.argv[1]))
