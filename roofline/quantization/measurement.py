"""What `--measure` found, as a result and in sentences."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from roofline.files import PathLike
from roofline.quantization.contest import Entry
from roofline.quantization.job import Conversion, Job
from roofline.result.quantized import Ending, Measurement, TimedEngine
from roofline.units import counted

_ENDINGS = {
    Ending.BUDGET: "The search ended at its time budget, so a faster engine may exist: raise --time-budget.",
    Ending.INTERRUPTED: "The search was interrupted, so this is the best so far. Another run reuses its builds.",
}


def engine_path(output: PathLike) -> str | None:
    """Where the trtexec line saves it too. None beside /dev/null or a pipe."""
    is_stream = Path(output).exists() and not Path(output).is_file()
    return None if is_stream else f"{os.fspath(output).removesuffix('.onnx')}.engine"


def measurement_of(job: Job, conversion: Conversion, output: PathLike) -> Measurement | None:
    standings, written = conversion.standings, conversion.engine
    if job.rules is None or standings is None or written is None or conversion.simulated is None:
        return None
    machine, path = job.rules.workshop.machine, engine_path(output)
    engines = tuple(_timed(entry, conversion) for entry in standings.entries)
    return Measurement(
        gpu=machine.gpu.name,
        tensorrt=machine.tensorrt.version,
        engine_file=path and Path(path).name,
        measured_ms=written.ms,
        baseline_ms=engines[0].measured_ms or written.ms,
        simulated=conversion.simulated,
        engines=engines,
        ending=standings.ending,
    )


def _timed(entry: Entry, conversion: Conversion) -> TimedEngine:
    plans, built = conversion.plans, entry.built
    return TimedEngine(
        origin=entry.origin,
        quantized_layers=len(plans.quantized_kernels(entry.placement)) if plans else 0,
        forecast_ms=plans.forecast_ms(entry.placement) if plans else None,
        measured_ms=built.ms if built else None,
        build_s=round(built.build_s, 1) if built else None,
        loss=entry.loss if entry.loss is None or math.isfinite(entry.loss) else 1.0,  # JSON has no infinity
        failure=entry.failure,
        written=built is conversion.engine,
    )


def what_was_measured(measurement: Measurement) -> Iterator[str]:
    timed = [engine for engine in measurement.engines if engine.measured_ms]
    saved = f" This model's is saved as {measurement.engine_file}." if measurement.engine_file else ""
    machine = f"{measurement.gpu} with TensorRT {measurement.tensorrt}"
    yield f"It timed {counted(len(timed), 'engine')} on this {machine}.{saved}"
    if measurement.ending in _ENDINGS:
        yield _ENDINGS[measurement.ending]


def measurement_notes(job: Job, conversion: Conversion) -> Iterator[str]:
    if job.rules is None or conversion.standings is None:
        return
    if conversion.engine is None:
        yield "Interrupted before any engine was timed, so this is the forecast's plan, checked on the CPU."
    for number, entry in enumerate(conversion.standings.entries, 1):
        if entry.failure:
            yield f"Engine {number}, the {entry.origin}, failed. {entry.failure}"
    yield from job.rules.workshop.notes
