"""A `Target`: all that decides how a graph becomes kernels, and what those cost."""

import functools
from dataclasses import dataclass

from roofline.target.constants import Constants
from roofline.target.hardware import Hardware, HardwareSource, load_hardware
from roofline.target.tensorrt import DEFAULT_RELEASE, Release, ReleaseSource, find_release
from roofline.terms import DType


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    tensorrt: Release = DEFAULT_RELEASE

    @functools.cached_property
    def device(self) -> Hardware:
        """The hardware, with the cost model's constants for this TensorRT."""
        return self.hardware.under(self.tensorrt.generation)

    @functools.cached_property
    def constants(self) -> Constants:
        return self.device.forecast

    @property
    def floats(self) -> DType:
        """The type of the layers that a plan does not quantize."""
        return DType.FP16 if self.hardware.supports(DType.FP16) else DType.FP32


def load_target(hw: HardwareSource, tensorrt: ReleaseSource = DEFAULT_RELEASE) -> Target:
    return Target(load_hardware(hw), find_release(tensorrt))
