"""`quantize` beside NVIDIA's ModelOpt, on trained weights and on test samples that neither saw.

    python -m benches.repairs FOLDER OUT --modelopt PYTHON [--samples 300] [--models NAME...] [--runs RUN...]

FOLDER is as benches.export_pretrained leaves it, with the inputs of benches.accuracy or of benches.labelled_photos.
Neither tool sees the labels. PYTHON has `nvidia-modelopt[onnx]`. The models stay in OUT as NAME.RUN.onnx, for
benches.gains to time, and OUT/results.jsonl gets a line for each.
"""

import argparse
import itertools
import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import roofline
from benches import one_thread

TEST = 200
TOKENS = 64
IMAGENET_CLASSES = 1000
PLANS = {  # the device and the batch
    "resnet18": ("h100", 32),
    "resnet50": ("h100", 32),
    "resnet50_timm": ("h100", 32),
    "efficientnet": ("orin", 8),
    "mobilenet": ("orin", 32),
    "yolo": ("orin", 32),
    "detr": ("orin", 8),
    "dinov2": ("t4", 32),
    "vit": ("t4", 32),
    "distilbert": ("t4", 32),
}
ANY_LOSS = ("--tolerance", "1000000%")
OPTIONS = {"plain": (*ANY_LOSS, "--no-repair"), "whole": ANY_LOSS, "default": ()}


def read_images(folder):
    pixels = np.array([Image.open(path).convert("RGB") for path in sorted(folder.iterdir())], np.float32) / 255
    return pixels.transpose(0, 3, 1, 2)


def read_inputs(folder, name):
    if name == "distilbert":
        from tokenizers import Tokenizer

        sentences = re.findall(r"[A-Z][a-z ,'\n]{40,200}\.", (folder / "text.txt").read_text())
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))  # BERT's uncased vocabulary
        tokenizer.enable_padding(length=TOKENS)
        tokenizer.enable_truncation(TOKENS)
        encoded = tokenizer.encode_batch(list(dict.fromkeys(sentences)))
        ids, masks = zip(*((each.ids, each.attention_mask) for each in encoded))
        return {"input_ids": np.array(ids), "attention_mask": np.array(masks)}
    if name == "yolo":
        return {"images": read_images(folder / "shapes")}
    images = read_images(folder / ("detr" if name == "detr" else "crops"))
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return {"images": (images - mean) / deviation}


def answers(path, inputs):
    """The first output. Constants are folded, and Q/DQ pairs are left to round as the graph says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    count = len(next(iter(inputs.values())))
    feeds = ({name: values[index][None] for name, values in inputs.items()} for index in range(count))
    return np.concatenate([session.run(None, feed)[0] for feed in feeds]).astype(float)


def compare(name, expected, actual):
    """Logits are centred first: an offset that all share changes no answer, and would hide the error."""
    if name == "yolo":  # the scores, and the boxes of the anchors that find something
        found = expected[:, 4:].max(1) >= 0.25
        boxes = [each.transpose(0, 2, 1)[found, :4] for each in (expected, actual)]
        return {"error": relative_error(expected[:, 4:], actual[:, 4:]), "box_error": relative_error(*boxes)}
    if name == "dinov2":
        return {"error": relative_error(expected, actual)}
    error = relative_error(*(each - each.mean(-1, keepdims=True) for each in (expected, actual)))
    return {"error": error, "changed_answers": round(float(np.mean(expected.argmax(-1) != actual.argmax(-1))), 4)}


def relative_error(expected, actual):
    return round(float(np.linalg.norm(expected - actual) / np.linalg.norm(expected)), 4)


def cpu_seconds(python, *arguments, log):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with log.open("w") as file:
        subprocess.run([python, one_thread.__file__, *map(str, arguments)], check=True, stdout=file, stderr=file)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def checking_seconds(log):
    """Of the stages that judge accuracy, which ModelOpt does not do."""
    stages = re.findall(r"^\[ *(\d+) s\] (.*)", log.read_text(), re.MULTILINE)
    spans = ((stage, int(end) - int(start)) for (start, stage), (end, _) in itertools.pairwise(stages))
    return sum(seconds for stage, seconds in spans if stage.startswith(("Running FP32", "Trying", "Certifying")))


def run_modelopt(python, model, samples, written, plan):
    options = ["--onnx_path", model, "--calibration_data_path", samples, "--calibration_eps", "cpu"]
    log = written.with_suffix(".log")
    seconds = cpu_seconds(python, "modelopt.onnx.quantization", *options, "--output_path", written, log=log)
    runs = roofline.analyze(written, hw=plan[0], batch=plan[1], precision=["fp16", "as-is"]).runs
    return {"cpu_s": seconds, "forecast_gain": round(runs[0].ms / runs[1].ms, 2)}


def run_ours(options, model, samples, written, plan):
    report = written.with_suffix(".json")
    options = [*options, "--hw", plan[0], "--batch", plan[1], "--samples", samples, "--json", report, "-o", written]
    seconds = cpu_seconds(sys.executable, "roofline", "quantize", model, *options, log=written.with_suffix(".log"))
    result = json.loads(report.read_text())
    return {
        "cpu_s": seconds,
        "checking_s": checking_seconds(written.with_suffix(".log")),
        "forecast_gain": round(result["fp16_forecast_ms"] / result["forecast_ms"], 2),
        "int8_layers": len(result["int8_layers"]),
        "reported_loss": round(result["accuracy"]["loss"], 4),
        "repairs": [each["name"] for each in result["repairs"]],
    }


def bench(name, arguments):
    model, inputs = arguments.folder / f"{name}.onnx", read_inputs(arguments.folder, name)
    samples, held_out = arguments.out / f"{name}.npz", arguments.test
    test = {key: values[-held_out:] for key, values in inputs.items()}
    np.savez(samples, **{key: values[:-held_out][: arguments.samples] for key, values in inputs.items()})
    if not (reference := arguments.out / f"{name}.fp32.npy").exists():
        np.save(reference, answers(model, test))
    for run in arguments.runs:
        written = arguments.out / f"{name}.{run}.onnx"
        if run == "modelopt":
            figures = run_modelopt(arguments.modelopt, model, samples, written, PLANS[name])
        else:
            figures = run_ours(OPTIONS[run], model, samples, written, PLANS[name])
        expected, actual = np.load(reference), answers(written, test)
        figures |= compare(name, expected, actual)
        if (labels := arguments.folder / "labels.npy").exists() and expected.shape[1:] == (IMAGENET_CLASSES,):
            truth = np.load(labels)[-held_out:]
            figures["top1"] = [round(np.mean(each.argmax(-1) == truth), 4) for each in (expected, actual)]
        line = json.dumps({"model": name, "run": run, "samples": arguments.samples, **figures})
        print(line, flush=True)
        with (arguments.out / "results.jsonl").open("a") as file:
            print(line, file=file)
    samples.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--modelopt", default=sys.executable)
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--test", type=int, default=TEST, help="how many of the last inputs no tool sees")
    parser.add_argument("--models", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--runs", nargs="+", choices=["modelopt", *OPTIONS], default=["modelopt", *OPTIONS])
    given = parser.parse_args()
    given.out.mkdir(exist_ok=True)
    for each in given.models:
        bench(each, given)
