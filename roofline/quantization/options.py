"""What `quantize` was asked for, checked before any work."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roofline.errors import RooflineError
from roofline.files import PathLike
from roofline.quantization.calibration import METHODS
from roofline.quantization.functions import Function
from roofline.quantization.images import Preset
from roofline.quantization.samples import SampleSource
from roofline.result.quantized import TaskName


@dataclass(frozen=True)
class SampleOptions:
    samples: SampleSource | None
    labels: Any
    validation: SampleSource | None
    validation_labels: Any
    preprocessing: Preset | Function | None
    image_size: tuple[int, int] | None

    def __post_init__(self) -> None:
        if self.samples is None and (self.labels is not None or self.validation is not None):
            raise RooflineError("--labels and --validation need --samples.")
        if self.validation is None and self.validation_labels is not None:
            raise RooflineError("--validation-labels needs --validation.")


@dataclass(frozen=True)
class JudgeOptions:
    task: TaskName | None
    metric: Function | None
    tolerance: float

    def __post_init__(self) -> None:
        if self.task is not None and self.metric is not None:
            raise RooflineError("--metric takes the place of a task's measure. Give it or --task, not both.")
        if not 0 <= self.tolerance < math.inf:
            raise RooflineError(f"The tolerance is a share such as 0.01, not {self.tolerance}.")


@dataclass(frozen=True)
class CalibrationOptions:
    method: str | None
    percentile: float | None
    cache: PathLike | None
    allows_repairs: bool  # those that a cache holds
    tries_repairs: bool

    def __post_init__(self) -> None:
        if self.method not in (None, *METHODS):
            raise RooflineError(f"--method takes {', '.join(METHODS)}, not {self.method!r}.")
        if self.percentile is not None and not 50 < self.percentile <= 100:
            raise RooflineError(f"--percentile must be above 50 and at most 100, not {self.percentile}.")

    @property
    def existing_cache(self) -> PathLike | None:
        return self.cache if self.cache is not None and Path(self.cache).exists() else None


@dataclass(frozen=True)
class MeasureOptions:
    measure: bool
    time_budget_s: float | None
    optimization_level: int | None

    def __post_init__(self) -> None:
        if not self.measure and (self.time_budget_s is not None or self.optimization_level is not None):
            raise RooflineError("--time-budget and --optimization-level need --measure.")
        if self.time_budget_s is not None and not self.time_budget_s >= 0:
            raise RooflineError(f"--time-budget takes a time such as 90s or 10min, not {self.time_budget_s:g}.")
        if self.optimization_level not in (None, *range(6)):
            raise RooflineError(f"--optimization-level takes 0 to 5, not {self.optimization_level}.")

    @property
    def budget_s(self) -> float:
        return 240.0 if self.time_budget_s is None else self.time_budget_s
