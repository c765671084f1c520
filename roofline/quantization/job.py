"""What `quantize` is asked to convert, and a model as it converts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from roofline.ir import Node
from roofline.plan.hazards import Hazard
from roofline.plan.interface import Interface
from roofline.quantization.calibration import Calibration
from roofline.quantization.check import Checker
from roofline.quantization.contest import Rules, Standings, worth_timing
from roofline.quantization.engines import Built
from roofline.quantization.plans import Plans
from roofline.quantization.search import Outcome
from roofline.result.quantized import Accuracy
from roofline.rewrite.editable import Editable
from roofline.target.target import Target
from roofline.target.tensorrt import Release
from roofline.terms import DType
from roofline.variants import Variants


@dataclass(frozen=True)
class Job:
    source: Editable
    reference: Editable  # in FP32
    variants: Variants
    release: Release
    target: Target | None
    dtype: DType | None  # INT8 or FP8; None for FP16 alone
    checker: Checker | None  # None with no samples
    io: DType | None = None
    rules: Rules | None = None  # of --measure

    def plans(self, variants: Variants, calibration: Calibration | None) -> Plans | None:
        if not self.dtype or not self.target:
            return None
        plans = Plans(variants, self.target, calibration, self.dtype)
        return worth_timing(plans) if self.rules else plans


@dataclass(frozen=True)
class Conversion:
    model: Editable
    outcome: Outcome
    guards: Mapping[Hazard, list[Node]]
    variants: Variants  # with the guards
    plans: Plans | None  # None where FP16 alone was asked for
    accuracy: Accuracy | None
    refused: Accuracy | None = None  # of the plan that was picked, if it failed its certificate
    interface: Interface = field(default_factory=Interface)
    standings: Standings | None = None  # of --measure
    simulated: Accuracy | None = None  # in ONNX Runtime, where `accuracy` is an engine's

    @property
    def engine(self) -> Built | None:
        return self.standings.engine_of(self.outcome.plan.placement) if self.standings else None

    @property
    def chosen_on_gpu(self) -> bool:
        """By this run, or by the one whose cache it was rebuilt from with no samples."""
        return self.engine is not None or (self.outcome.calibration.measured and self.accuracy is None)
