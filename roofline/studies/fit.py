"""Whether one device keeps up with a set of streams, and which is the smallest that does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from roofline.cost.roofs import predicted_run
from roofline.result.studies import DeviceFit, Fit
from roofline.studies.memory import activation_bytes, weight_bytes
from roofline.studies.needs import Frame
from roofline.target.hardware import Hardware, HardwareSource, load_hardware, power_modes
from roofline.target.target import Target
from roofline.target.tensorrt import Release
from roofline.terms import Precision

# With no graph there is no forecast, and only a need within these shares of the data sheet is taken to fit. They are
# rules of thumb. The first gives way to the user's own utilization.
SURE_OF_COMPUTE, SURE_OF_BANDWIDTH = 0.5, 0.75
SURE_OF_MEMORY = 0.85  # the rest is for TensorRT's workspace, the CUDA context and, on a Jetson, the system


@dataclass(frozen=True)
class Job:
    frame: Frame
    fps: float
    streams: int

    @property
    def rate(self) -> float:
        return self.fps * self.streams


class _Busy(NamedTuple):
    """The share of each second that a device works, with its interval."""

    low: float
    expected: float
    high: float


@dataclass(frozen=True)
class Need:
    """Models that take turns on one GPU, so that their times add up."""

    jobs: Sequence[Job]
    precision: Precision
    utilization: float
    tensorrt: Release

    @property
    def rate(self) -> float:
        return sum(job.rate for job in self.jobs)

    @property
    def partial(self) -> bool:
        return any(job.frame.variants and job.frame.variants.flow.workload.uncounted for job in self.jobs)

    @property
    def ops_a_second(self) -> float:
        return sum(job.frame.ops * job.rate for job in self.jobs)

    @property
    def bytes_a_second(self) -> float:
        return sum(job.frame.traffic_bytes * job.rate for job in self.jobs)

    @property
    def memory_bytes(self) -> float:
        return sum(job.frame.memory_bytes for job in self.jobs)

    def at_peak(self, device: Hardware) -> dict[Literal["compute", "bandwidth"], float]:
        """How busy each would be, at the data sheet's rates."""
        return {
            "compute": self.ops_a_second / (device.matrix_tflops(self.precision) * 1e12 * self.utilization),
            "bandwidth": self.bytes_a_second / (device.bandwidth_gbs * 1e9),
        }


def judge(need: Need, hw: str, device: Hardware) -> DeviceFit:
    at_peak = need.at_peak(device)
    bound = max(at_peak, key=at_peak.__getitem__)
    forecast, memory_bytes = _forecast(need, Target(device, need.tensorrt))
    sure_of_compute = SURE_OF_COMPUTE if need.utilization == 1 else 1
    unsure = max(at_peak["compute"] / sure_of_compute, at_peak["bandwidth"] / SURE_OF_BANDWIDTH)
    busy = forecast or _Busy(at_peak[bound], at_peak[bound], unsure)
    for_speed = max(_whole_devices(at_peak[bound]), 1)
    memory_share = memory_bytes / (device.memory_gb * 1e9) if device.memory_gb else 0
    for_memory = _whole_devices(memory_share)
    if max(for_speed, for_memory, _whole_devices(busy.low)) > 1:
        fit = Fit.DOES_NOT_FIT
    elif need.partial or _whole_devices(busy.high) > 1 or memory_share > SURE_OF_MEMORY:
        fit = Fit.MEASURE
    else:
        fit = Fit.FITS
    return DeviceFit(
        name=device.name,
        precision=need.precision,
        dense_tops=device.matrix_tflops(need.precision),
        advertised_tops=device.advertised_tops,
        advertised_as=device.advertised_as,
        fps=need.rate / at_peak[bound],
        limit="memory" if for_memory > for_speed or (for_speed == 1 and memory_share > SURE_OF_MEMORY) else bound,
        devices=max(for_speed, for_memory),
        forecast_fps=need.rate / forecast.expected if forecast else None,
        forecast_devices=max(_whole_devices(forecast.expected), for_memory, 1) if forecast else None,
        forecast_fps_low=need.rate / forecast.high if forecast else None,
        forecast_fps_high=need.rate / forecast.low if forecast else None,
        fit=fit,
        margin=1 / max(busy.expected, at_peak[bound]) - 1,
        hw=hw,
        bandwidth_gbs=device.bandwidth_gbs,
        memory_gb=device.memory_gb,
        validation=device.validation,
    )


def _whole_devices(share: float) -> int:
    return math.ceil(share - 1e-9)


def _forecast(need: Need, target: Target) -> tuple[_Busy | None, float]:
    """With the memory that the models take as they are planned for this target."""
    low = expected = high = memory_bytes = 0.0
    for job in need.jobs:
        variants = job.frame.variants
        if variants is None:
            return None, need.memory_bytes
        variant = variants.get(need.precision, target)
        layers, runs_a_ms = variant.layers, job.rate / job.frame.batch / 1000
        run = predicted_run(need.precision, layers, target, forecasts=variant.forecasts(target))
        low += (run.forecast_low_ms or run.ms) * runs_a_ms
        expected += run.ms * runs_a_ms
        high += (run.forecast_high_ms or run.ms) * runs_a_ms
        memory_bytes += weight_bytes(layers) + activation_bytes(variants.flow, layers)
    return _Busy(low, expected, high), memory_bytes


def judge_all(need: Need, sources: Sequence[HardwareSource]) -> list[DeviceFit]:
    """The devices as they are named, and then the other power modes that are a better answer."""
    options = {load_hardware(source): _option(source) for source in sources}
    fits = {device: judge(need, hw, device) for device, hw in options.items()}
    names = {device.name for device in options}
    for source in sources:
        options |= {mode: _option(hw) for hw, mode in power_modes(source).items() if mode.name not in names}
    order = _smallest_first(list(options), need.precision)
    may_fit = False
    for device in order:  # up to the first that fits, with the first that may
        if max(need.at_peak(device).values()) > 1 + 1e-9:
            continue
        fit = fits.get(device) or judge(need, options[device], device)
        if fit.fit == Fit.FITS or (fit.fit == Fit.MEASURE and not may_fit):
            fits[device], may_fit = fit, True
        if fit.fit == Fit.FITS:
            break
    shown = [device for device in order if device in fits]
    return [replace(fit, rank=shown.index(device)) for device, fit in fits.items()]


def _option(source: HardwareSource) -> str:
    """A file goes without its folder, as reports are passed around."""
    return source.name if isinstance(source, Hardware) else Path(source).name.strip()


def _smallest_first(devices: Sequence[Hardware], precision: Precision) -> list[Hardware]:
    """By the module's or the card's rated power, then its memory, and then the speed of its mode."""
    rated = all(device.rated_watts for device in devices)

    def size(device: Hardware) -> tuple[float, ...]:
        watts = (device.rated_watts or 0) if rated else 0
        return watts, device.memory_gb or 0, device.matrix_tflops(precision), device.bandwidth_gbs

    return sorted(devices, key=size)
