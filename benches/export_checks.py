"""Exports the whole models that check the forecast: python -m benches.export_checks FOLDER

They were chosen before the forecast was fitted, and nothing is fitted to them. Each has fixed shapes and no weights.
Needs torch, torchvision, timm, transformers and ultralytics.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
import transformers as hf

from benches.export_models import detector, save_weightless


class First(torch.nn.Module):
    """A Hugging Face model with only its first output."""

    def __init__(self, model, config):
        super().__init__()
        config._attn_implementation, config.use_cache = "eager", False
        self.model = model(config)

    def forward(self, x):
        mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        return self.model(x, **mask)[0]


def images(batch, side=224):
    return torch.zeros(batch, 3, side, side)


def tokens(batch, length):
    return torch.ones(batch, length, dtype=torch.long)


def vision(name, **options):
    return partial(torchvision.models.get_model, name, **options)


def timms(name):
    return partial(timm.create_model, name)


_ALBERT = hf.AlbertConfig(hidden_size=768, num_attention_heads=12, intermediate_size=3072)
_DINO = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
# By the engine's name: MODEL-PRECISION-bBATCH, with -rtx where TensorRT-RTX builds it and not 8.6.
CHECKS = {
    "squeezenet1_1-fp16-b1": (vision("squeezenet1_1"), images(1)),
    "alexnet-fp16-b1": (vision("alexnet"), images(1)),
    "darknet53-fp16-b1": (timms("darknet53"), images(1, 256)),
    "darknet53-int8-b16": (timms("darknet53"), images(16, 256)),
    "mnasnet1_0-fp16-b1": (vision("mnasnet1_0"), images(1)),
    "xception-fp16-b16": (timms("legacy_xception"), images(16, 299)),
    "vovnet39-fp16-b8": (timms("vovnet39a"), images(8)),
    "googlenet-int8-b32": (vision("googlenet", aux_logits=False, init_weights=False), images(32)),
    "r3d_18-fp16-b2": (vision("r3d_18"), torch.zeros(2, 3, 16, 112, 112)),
    "yolov8s-fp16-b1": (partial(detector, "yolov8s"), images(1, 640)),
    "yolov5m-int8-b4": (partial(detector, "yolov5m"), images(4, 640)),
    "convnext_tiny-fp16-b2": (timms("convnext_tiny"), images(2, 288)),
    "albert-fp16-b4": (partial(First, hf.AlbertModel, _ALBERT), tokens(4, 384)),
    "convnext_small-fp16-b16-rtx": (timms("convnext_small"), images(16)),
    "t5_small-fp16-b16-rtx": (partial(First, hf.T5EncoderModel, hf.T5Config()), tokens(16, 256)),
    "dinov2_small-fp16-b1-rtx": (partial(First, hf.Dinov2Model, _DINO), images(1, 518)),
    "opt_125m-fp16-b2-rtx": (partial(First, hf.OPTModel, hf.OPTConfig()), tokens(2, 512)),
    "mixer_b16-fp16-b16-rtx": (timms("mixer_b16_224"), images(16)),
    "segformer_b0-fp16-b2-rtx": (partial(First, hf.SegformerModel, hf.SegformerConfig()), images(2, 512)),
    "wav2vec2-fp16-b1-rtx": (partial(First, hf.Wav2Vec2Model, hf.Wav2Vec2Config()), torch.zeros(1, 160000)),
}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (build, example) in CHECKS.items():
        module = build().eval()
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            for parameter in module.parameters():  # or the exporter would share the equal ones
                parameter += torch.rand_like(parameter) / 100
            path = f"{scratch}/model.onnx"
            torch.onnx.export(module, (example,), path, input_names=["input"], opset_version=17, dynamo=False)
            save_weightless(path, folder / f"{name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
