"""The command that takes each piece of advice, or shows what it would gain. Every word is quoted for a shell."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from roofline.graph.inputs import Sizes
from roofline.graph.model import ModelSource
from roofline.result.analysis import Finding, Result
from roofline.target.hardware import HardwareSource
from roofline.target.tensorrt import DEFAULT_RELEASE, Release
from roofline.terms import Precision
from roofline.units import dims

_SAMPLES = "samples.npz"
_RECORDING_OPTIONS = ("--export", "--saveEngine", "--profilingVerbosity", "--separateProfileRun")


@dataclass(frozen=True)
class Question:
    """What `analyze` was asked, so that a command can ask about the same model, shapes and target."""

    model: ModelSource
    hw: HardwareSource
    sizes: Sizes
    tensorrt: Release
    pin: Mapping[str, str]
    quantized: bool  # the graph is, so `quantize` would not take it
    io: str | None = None


class _Step(NamedTuple):
    purpose: str
    command: str


def with_commands(result: Result, question: Question) -> Result:
    """Call it once the result has its trtexec line."""
    writer = _Writer(result, question)
    findings = tuple(replace(each, **writer.step_for(each)._asdict()) for each in result.advice.findings)
    return replace(result, advice=replace(result.advice, findings=findings))


class _Writer:
    def __init__(self, result: Result, question: Question) -> None:
        self.result, self.question = result, question
        self.model = os.fspath(question.model) if isinstance(question.model, str | os.PathLike) else "model.onnx"
        if self.model.startswith("-"):
            self.model = f"./{self.model}"
        self.stem = self.model.removesuffix(".onnx")

    def step_for(self, finding: Finding) -> _Step:
        match finding.topic:
            case "qdq" | "rejected":
                return self._quantize("To place the pairs anew")
            case "precision" if finding.precision == Precision.FP8 and not finding.layers:
                return self._quantize("With a few hundred of your real inputs", precision=Precision.FP8)
            case "precision" if not finding.layers:
                return _Step("To see its forecast", self._roofline("analyze", f"--precision=fp16,{finding.precision}"))
            case "precision":
                return _Step("", "")  # the plan's command takes all of these at once
            case "plan":
                return self._quantize("With a few hundred of your real inputs")
            case "io":
                return self._quantize("With a few hundred of your real inputs", "--io=fp16")
            case "accuracy":
                return self._quantize("To check it on your real inputs")
            case "tiles" | "batch" if self.result.model.batch:
                return self._sweep(self.result.model.batch)
            case "launch":
                return self._trtexec("To time it in a CUDA graph, on the target")
            case "sparsity" if not self.question.tensorrt.rtx:
                return self._trtexec("To time it as if pruned, before you retrain", "--sparsity=force")
            case "efficiency":
                return self._measure()
        return self._compare()

    def _roofline(self, command: str, *words: str, model: str = "", batches: str = "") -> str:
        options = [*_target_options(self.result, self.question), *_model_options(self.result, self.question, batches)]
        if self.question.io and command != "sweep":
            options.append(f"--io={self.question.io}")
        return shlex.join(["roofline", command, model or self.model, *options, *words])

    def _measure(self) -> _Step:
        timed = ",".join(run.precision for run in self.result.runs if run.measured)
        words = [*_model_options(self.result, self.question), "--precision", timed, "--optimization-level", "5"]
        return _Step("To try more kernels, on the target", shlex.join(["roofline", "measure", self.model, *words]))

    def _quantize(self, purpose: str, *more: str, precision: Precision | None = None) -> _Step:
        model = self.model
        if self.question.quantized or self.result.advice.findings[0].topic == "rejected":
            model, purpose = "float.onnx", f"{purpose}, from the float model that this one came from"
        advised = Precision.INT8 if self.result.advice.precision == Precision.INT8 else Precision.FP16
        precision = precision or advised
        words = [] if precision == Precision.INT8 else [f"--precision={precision}"]
        words += [*more, "--samples", _SAMPLES, "-o", f"{self.stem}.{precision}.onnx"]
        return _Step(purpose, self._roofline("quantize", *words, model=model))

    def _sweep(self, batch: int) -> _Step:
        batches = ",".join(str(batch * times) for times in (1, 2, 4, 8))
        return _Step(
            "To see what a larger batch gains, if the export lets it vary", self._roofline("sweep", batches=batches)
        )

    def _trtexec(self, purpose: str, *flags: str) -> _Step:
        """It writes no profile and no engine, so those of the user's last run stay."""
        words = shlex.split(self.result.advice.trtexec.removesuffix(" > trtexec.log"))
        kept = [word for word in words if not word.startswith(_RECORDING_OPTIONS)]
        return _Step(purpose, " ".join(word if word == "&&" else shlex.quote(word) for word in [*kept, *flags]))

    def _compare(self) -> _Step:
        before = self._roofline("analyze", "--json", "before.json")
        after = self._roofline("analyze", "--json", "after.json", model="changed.onnx")
        command = f"{before} && {after} && roofline diff before.json after.json"
        return _Step("To see the gain, once you have exported changed.onnx", command)


def _target_options(result: Result, question: Question) -> list[str]:
    """A hardware file goes without its folder, as reports are passed around."""
    hw = Path(question.hw).name if isinstance(question.hw, str | os.PathLike) else result.hardware.name
    release = question.tensorrt.name
    return ["--hw", hw] if release == DEFAULT_RELEASE.name else ["--hw", hw, "--tensorrt", release]


def _model_options(result: Result, question: Question, batches: str = "") -> list[str]:
    sizes = question.sizes
    recorded = any(run.measured for run in result.runs)  # then the recording gave the shapes
    shapes: Mapping[str, Sequence[int]] = {**result.model.inputs, **sizes.shapes} if recorded else sizes.shapes
    words = ["--batch", batches] if batches else []
    if not batches and result.model.batch and not result.model.inputs.keys() <= shapes.keys():
        words = ["--batch", str(result.model.batch)]
    words += [f"--shape={name}:{dims(shape)}" for name, shape in shapes.items()]
    words += [f"--dim={name}={size}" for name, size in sizes.dims.items()]
    words += [f"--value={name}:{','.join(map(str, values))}" for name, values in sizes.values.items()]
    return words + [f"--pin={pattern}={precision}" for pattern, precision in question.pin.items()]
