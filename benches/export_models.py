"""Exports, with random weights, the models behind published latencies: python -m benches.export_models FOLDER

Needs torch, torchvision, timm, transformers and ultralytics. The graphs are saved without their weights.
"""

import sys
import tempfile
from pathlib import Path

import onnx
import timm
import torch
import torchvision
import transformers
import ultralytics


def save_weightless(source, target):
    model = onnx.load(source)
    onnx.save(model, target, save_as_external_data=True, location="weights.data", size_threshold=4096)
    (target.parent / "weights.data").unlink()


def export(module, inputs, target):
    names = [f"input{index}" for index in range(len(inputs))]
    axes = {name: {0: "batch"} | ({1: "seq"} if x.ndim == 2 else {}) for name, x in zip(names, inputs)}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(
            module.eval(), inputs, path, input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False
        )
        save_weightless(path, target)


def detector(name):
    model = ultralytics.YOLO(f"{name}.yaml").model.eval().fuse()
    for module in model.modules():
        if hasattr(module, "export"):
            module.export, module.format = True, "onnx"
        if hasattr(module, "forward_split"):
            module.forward = module.forward_split
    return model


class Encoder(torch.nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(attn_implementation="eager", **sizes))

    def forward(self, ids):
        return self.bert(ids).last_hidden_state


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    jobs = {
        "seresnet50": (lambda: timm.create_model("seresnet50"), 224),
        "shufflenet_v2": (torchvision.models.shufflenet_v2_x1_0, 224),
        **{f"efficientvit_b{n}": (lambda n=n: timm.create_model(f"efficientvit_b{n}"), 224) for n in (1, 2, 3)},
        **{v + s: (lambda name=v + s: detector(name), 640) for v in ("yolov8", "yolo26") for s in "nsmlx"},
        "bert_base": (Encoder, 0),
        "bert_large": (lambda: Encoder(**large), 0),
    }
    for name, (build, side) in jobs.items():
        example = torch.zeros(1, 3, side, side) if side else torch.ones(1, 128, dtype=torch.long)
        export(build(), (example,), folder / f"{name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
