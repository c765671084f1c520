"""The result of `size`, as a document."""

import math
from collections.abc import Sequence

from roofline.report.document import Bars, Document, Mark, Span, Table
from roofline.result.studies import DeviceFit, Fit, SizedModel, Sizing
from roofline.terms import Precision
from roofline.units import (
    counted,
    figure,
    rough,
    rough_margin,
    scaled,
    spelled_count,
)


def sizing_document(sizing: Sizing) -> Document:
    fits = sorted(sizing.devices, key=lambda fit: (fit.rank, fit.dense_tops))
    marks = {index: Mark.WORSE for index, fit in enumerate(fits) if fit.fit == Fit.DOES_NOT_FIT}
    marks |= {index: Mark.CHOSEN for index, fit in enumerate(fits) if fit.name == sizing.smallest}
    names = " and ".join(model.name for model in sizing.models) or f"{spelled_count(sizing.parameters)} parameters"
    asked_fps = sizing.fps * sizing.streams
    return Document(
        title=f"A device for {names} at {asked_fps:,g} frames a second, in {sizing.precision.upper()}",
        facts=[_described(model, sizing) for model in sizing.models],
        verdict=sizing.verdict,
        tables=[_fits(fits, marks, asked_fps), _data_sheets(sizing, fits, marks)],
        notes=sizing.notes,
    )


def _described(model: SizedModel, sizing: Sizing) -> str:
    name = f"{model.name}: " if len(sizing.models) > 1 else ""
    tokens = f" of {counted(sizing.tokens, 'token')}" if sizing.tokens else ""
    return (
        f"{name}{spelled_count(model.parameters)} parameters, {scaled(model.ops_per_frame, 'OP')} a frame{tokens}; "
        f"{counted(model.streams, 'stream')} at {model.fps:g} frames a second, in batches of {model.batch:,}."
    )


def _fits(fits: Sequence[DeviceFit], marks: dict[int, Mark], asked_fps: float) -> Table:
    forecast = any(fit.forecast_fps for fit in fits)
    rows = [
        [
            fit.name.removeprefix("Jetson ").removeprefix("GeForce "),
            fit.fit or "-",
            rough(fit.forecast_fps) if fit.forecast_fps else figure(fit.fps),
            _interval(fit) if forecast else fit.limit,
            "-" if fit.margin is None else rough_margin(fit.margin),
            f"{fit.needed:,}",
        ]
        for fit in fits
    ]
    meanings = {
        "Frames/s": "the forecast for one device" if forecast else "the ceiling of one device, by its data sheet",
        **({"Likely": "set to hold four timings in five"} if forecast else {"Limit": "what sets it"}),
        "Margin": f"over the {asked_fps:,g} that you need",
        "Needed": "how many devices would share the streams",
    }
    return Table(
        "Devices, the smallest first",
        ["Device", "Verdict", ">Frames/s", ">Likely" if forecast else "Limit", ">Margin", ">Needed"],
        rows,
        marks=marks,
        chosen_as="smallest that fits",
        meanings=meanings,
        legend='"Measure it" is too close to call.' if any(fit.fit == Fit.MEASURE for fit in fits) else "",
        bars=_rates(fits, asked_fps),
    )


def _rates(fits: Sequence[DeviceFit], asked_fps: float) -> Bars:
    """On a logarithmic scale."""
    rates = [(x.forecast_fps_low or x.fps, x.forecast_fps_high or x.fps, x.forecast_fps or x.fps) for x in fits]
    every = [asked_fps, *(rate for row in rates for rate in row)]
    least, most = min(every) / 1.5, max(every) * 1.2

    def place(rate: float) -> float:
        return math.log(rate / least) / math.log(most / least)

    return Bars(f"Against {asked_fps:,g} frames/s", [Span(*map(place, row)) for row in rates], place(asked_fps))


def _interval(fit: DeviceFit) -> str:
    low, high = fit.forecast_fps_low, fit.forecast_fps_high
    return f"{rough(low)}-{rough(high)}" if low and high else "-"


def _data_sheets(sizing: Sizing, fits: Sequence[DeviceFit], marks: dict[int, Mark]) -> Table:
    advertised = sizing.precision == Precision.INT8  # the only one that is advertised
    rows = []
    for fit in fits:
        sizes = [fit.dense_tops, *([fit.advertised_tops] if advertised else []), fit.bandwidth_gbs]
        memory = f"{fit.memory_gb:g}" if fit.memory_gb else "-"
        rows.append([fit.hw or fit.name, *(figure(size) if size else "-" for size in sizes), memory])
        rows[-1] += [figure(fit.fps), fit.limit]
    rates = [">Dense TOPS", ">Advertised"] if advertised else [">Dense TFLOP/s"]
    return Table(
        f"Data sheets, in {sizing.precision.upper()}",
        ["--hw", *rates, ">GB/s", ">GB", ">Ceiling", "Limit"],
        rows,
        marks=marks,
        chosen_as="smallest that fits",
        meanings={
            rates[0].removeprefix(">"): "the GPU's peak, without sparsity",
            **({"Advertised": "the TOPS that NVIDIA quotes"} if advertised else {}),
            "GB/s": "the memory's bandwidth",
            "GB": "its size",
            "Ceiling": f"the frames a second at {sizing.utilization:.0%} of the peak, or at all of the bandwidth",
            "Limit": "which of those comes first",
        },
    )
