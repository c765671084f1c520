"""The trained models that benches.accuracy judges: python -m benches.export_pretrained FOLDER NAME...

Needs torch, timm and transformers. The Fashion-MNIST classifiers are trained here, on Debian's dataset-fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")
DETR_SIDE = 320


def export(module, side, path, outputs=("logits",), channels=3):
    axes = {name: {0: "batch"} for name in ("images", *outputs)}
    example = (torch.zeros(1, channels, side, side),)
    names = {"input_names": ["images"], "output_names": list(outputs)}
    torch.onnx.export(module.eval(), example, path, **names, dynamic_axes=axes, opset_version=17, dynamo=False)


class Outputs(nn.Module):
    """A transformers model that returns plain tensors."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        result = self.model(inputs)
        return tuple(result[name] for name in self.names)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, attention_mask=torch.ones_like(ids)).logits


class Masked(Logits):
    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).logits


def detr(folder):
    from transformers import DetrForObjectDetection

    names = ("logits", "pred_boxes")
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")
    export(Outputs(model, names), DETR_SIDE, folder / "detr.onnx", names)


def resnet50(folder):
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(Outputs(model, ["logits"]), 224, folder / "resnet50.onnx")


def resnet18(folder):
    import timm

    export(timm.create_model("resnet18.a1_in1k", pretrained=True), 224, folder / "resnet18.onnx")


def resnet50_timm(folder):
    import timm

    export(timm.create_model("resnet50.a1_in1k", pretrained=True), 224, folder / "resnet50_timm.onnx")


def efficientnet(folder):
    import timm

    export(timm.create_model("efficientnet_b0.ra_in1k", pretrained=True), 224, folder / "efficientnet.onnx")


def mobilenet(folder):
    import timm

    export(timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True), 224, folder / "mobilenet.onnx")


def vit(folder):
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    export(Outputs(model, ["logits"]), 224, folder / "vit.onnx")


def dinov2(folder):
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    export(Outputs(model, ["pooler_output"]), 224, folder / "dinov2.onnx", ("embedding",))


def distilbert(folder):
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    inputs = ["input_ids", "attention_mask"]
    mask = torch.tensor([[1] * 60 + [0] * 4] * 2)
    axes = {name: {0: "batch"} for name in (*inputs, "logits")}
    names = {"input_names": inputs, "output_names": ["logits"], "opset_version": 17, "dynamo": False}
    torch.onnx.export(
        Masked(model).eval(), (mask, mask.clone()), folder / "distilbert.onnx", **names, dynamic_axes=axes
    )


def distilgpt2(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager", use_cache=False)
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        (folder / "text.txt").read_text()[:20_000]
    ).input_ids
    ids = np.reshape(tokens[: 60 * 32], (60, 32))
    np.savez(folder / "tokens.npz", input_ids=ids)
    names = {"input_names": ["input_ids"], "output_names": ["logits"], "opset_version": 17, "dynamo": False}
    wrapped = Logits(model).eval()
    torch.onnx.export(wrapped, (torch.tensor(ids[:1]),), folder / "distilgpt2.onnx", **names)


def read_fashion(part):
    images = np.frombuffer(
        gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels.astype(np.int64)


def train(model, images, targets, smoothing=0.0):
    optimizer = torch.optim.AdamW(model.parameters())
    batches = [batch for _ in range(2) for batch in torch.randperm(len(images)).split(128)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), targets[batch], label_smoothing=smoothing).backward()
        optimizer.step()
        schedule.step()


def trunk():
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 1), (32, 32, 2))
    ]


def garments(folder):
    """A segmenter: each pixel is the background, or its garment's class."""
    images, labels = map(torch.tensor, read_fashion("train"))
    wide = nn.Sequential(nn.Conv2d(32, 32, 5, 1, 2), nn.BatchNorm2d(32), nn.ReLU())
    model = nn.Sequential(*trunk()[:3], wide, nn.Conv2d(32, 11, 1), nn.Upsample(scale_factor=4, mode="bilinear"))
    train(model, images[:30_000], ((images[:, 0] > 0.1) * (labels[:, None, None] + 1))[:30_000])
    export(model, 28, folder / "garments.onnx", ("out",), channels=1)


def fashion(folder):
    """Two classifiers: a plain one, and one whose smoothed labels leave it less confident than it is right."""
    images, labels = map(torch.tensor, read_fashion("train"))
    test_images, test_labels = read_fashion("t10k")
    np.savez(folder / "fashion.npz", images=test_images, labels=test_labels)
    for name, smoothing in (("fashion", 0.0), ("fashion_smoothed", 0.2)):
        model = nn.Sequential(*trunk(), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
        train(model, images, labels, smoothing)
        export(model, 28, folder / f"{name}.onnx", channels=1)


if __name__ == "__main__":
    pretrained = (detr, resnet50, resnet50_timm, resnet18, efficientnet, mobilenet, vit, dinov2, distilbert, distilgpt2)
    exporters = {exporter.__name__: exporter for exporter in (*pretrained, fashion, garments)}
    for name in sys.argv[2:]:
        exporters[name](Path(sys.argv[1]))
