"""`roofline quantize` on pretrained models, with its time and memory: python -m benches.accuracy FOLDER

FOLDER holds photos/, text.txt, tokenizer.json, and resnet18.onnx, resnet50.onnx and minilm.onnx.
docs/benchmarks.md says where each came from. Needs `tokenizers<1`.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from benches.process import run_process

SAMPLES = 500
TOKENS = 64


def write_crops(photos, folder):
    """Seeded crops of a third to all of a photograph's short side, half of them mirrored."""
    folder.mkdir(exist_ok=True)
    images = [Image.open(path).convert("RGB") for path in sorted(photos.iterdir())]
    generator = np.random.default_rng(0)
    for index in range(SAMPLES):
        image = images[generator.integers(len(images))]
        side = int(min(image.size) * generator.uniform(1 / 3, 1))
        left, top = (generator.integers(length - side + 1) for length in image.size)
        crop = image.resize((224, 224), box=(left, top, left + side, top + side))
        (crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else crop).save(folder / f"{index:03}.png")


def write_sentences(folder):
    sentences = re.findall(r"[A-Z][a-z ,'\n]{40,200}\.", (folder / "text.txt").read_text())[:SAMPLES]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    np.savez(folder / "sentences.npz", **{name: [getattr(e, field) for e in encoded] for name, field in fields.items()})


def main(folder, only):
    write_crops(folder / "photos", folder / "crops")
    write_sentences(folder)
    for name, hw, samples in (
        ("resnet50", "h100", "crops"),
        ("resnet18", "orin", "crops"),
        ("minilm", "t4", "sentences.npz"),
    ):
        if only and name not in only:
            continue
        model, report = folder / f"{name}.onnx", folder / f"{name}.json"
        options = ["--hw", hw, "--batch", "32", "--samples", folder / samples, "--json", report]
        options += ["--preprocess", "imagenet"] if samples == "crops" else []
        seconds, mib, _ = run_process(
            [sys.executable, "-m", "roofline", "quantize", model, *options, "-o", folder / f"{name}.int8.onnx"]
        )
        result = json.loads(report.read_text())
        speed = result["fp16_forecast_ms"] / result["forecast_ms"]
        print(
            f"{name} for {hw}: {len(result['int8_layers'])} INT8 layers, "
            f"forecast {speed:.2f}x, {seconds:.0f} s, {mib:.0f} MiB"
        )
        print(*result["verdict"], result["accuracy"]["top1_agreement"], result["tradeoffs"], sep="\n", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
