"""`hw calibrate`: times the suite on this GPU until the time is up, and fits the forecast to it."""

import contextlib
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from roofline.errors import RooflineError
from roofline.files import PathLike, make_folder, write_file, write_files
from roofline.fitting.calibration import FEWEST_GRAPHS, Calibration, calibrate_from, refuse_other_gpu
from roofline.fitting.folder import FORMAT, MODEL, SECONDS, Manifest, is_timed, start_folder
from roofline.fitting.suite import MINUTES, Case, calibration_cases, optimization_level, seconds_of
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.live.bench import buildable
from roofline.live.builder import TensorRT
from roofline.live.child import Job, trace_kernels
from roofline.live.cuda import Gpu
from roofline.live.device import cache_for, identify
from roofline.live.feeds import random_feeds
from roofline.live.probe import with_memory_and_launch
from roofline.live.progress import Progress
from roofline.live.recording import time_engine
from roofline.live.timing import executing
from roofline.result.saved import to_json
from roofline.rewrite.load import open_model
from roofline.target.hardware import HardwareSource, load_hardware
from roofline.target.target import Target
from roofline.trt.files import FOLDER_FORMAT
from roofline.variants import Variants
from roofline.work.count import count

_TIMED_S = 0.1


def calibrate(
    folder: PathLike,
    hw: HardwareSource | None = None,
    *,
    minutes: float = MINUTES,
    progress: Progress = lambda message: None,
) -> Calibration:
    """The timings are kept in `folder`. Those that are there already count towards the `minutes`."""
    folder, seconds, failures = Path(folder), seconds_of(minutes), []
    with Gpu() as gpu:
        tensorrt = TensorRT()
        known = identify(gpu.name, gpu.sms, gpu.memory_bytes) if hw is None else load_hardware(hw)
        refuse_other_gpu(gpu.name, known)
        tensorrt.cache = cache_for(gpu.name, gpu.sms, known, tensorrt.version)
        progress("bandwidth and launch cost")
        target = Target(with_memory_and_launch(known, gpu), tensorrt.release)
        cases = calibration_cases(target)
        graphs = {case.name: case.precision for case in cases}
        identity = f"{gpu.name}, TensorRT {tensorrt.version}"
        start_folder(folder, Manifest(FORMAT, known.name, tensorrt.release.name, graphs, identity), target.hardware)
        for case in cases:
            spent = [_seconds_spent(folder / name) for name in graphs if is_timed(folder / name)]
            if len(spent) >= FEWEST_GRAPHS and sum(spent) + statistics.median(spent) > seconds:
                break
            if is_timed(folder / case.name):
                continue
            progress(f"{case.name}, after {sum(spent):.0f} of {seconds:.0f} s")
            started = time.monotonic()
            try:
                _time(case, target, tensorrt, gpu, folder / case.name)
            except RooflineError as error:
                failures.append(f"{case.name}: {error}")
                if len(failures) >= FEWEST_GRAPHS and not spent:
                    raise
                continue  # and it is tried again next time
            write_file(folder / case.name / SECONDS, f"{time.monotonic() - started:.0f}\n")
    progress("fitting")
    calibration = calibrate_from(folder)
    return replace(calibration, problems=(*failures, *calibration.problems))


def _seconds_spent(folder: Path) -> int:
    """A power cut can leave the file empty, which is no reason to lose the timings."""
    try:
        return int((folder / SECONDS).read_bytes())
    except (OSError, ValueError):
        return 0


def _time(case: Case, target: Target, tensorrt: TensorRT, gpu: Gpu, folder: Path) -> None:
    proto, pin = case.graph()
    variants = Variants(count(resolve(read_model(proto), Sizes())), pin)
    graph = variants.flow.workload.graph
    source = open_model(proto, graph, allow_random=True)
    model, options = buildable(source, variants.get(case.precision, target), variants, tensorrt.release)
    plan = tensorrt.build(model, replace(options, optimization_level=optimization_level(tensorrt.release)))
    feeds = random_feeds(variants.flow)
    with executing(tensorrt, gpu, plan, feeds) as execution:
        timing = time_engine(execution, gpu.pci_bus_id, _TIMED_S)
    run = {
        "format": FOLDER_FORMAT,
        "precision": case.precision,
        "input_shapes": {tensor.name: tensor.shape for tensor in graph.inputs},
        "gpu": gpu.name,
        "tensorrt": tensorrt.version,
        "pin": pin,
        **timing.record(),
    }
    files = {MODEL: proto.SerializeToString(), "run.json": to_json(run), **timing.files}
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(RooflineError):  # else the profile serves
        write_file(engine := Path(scratch, "model.engine"), plan)
        files["kernels.json"] = trace_kernels(Job(engine, feeds, (), tensorrt.cache))
    make_folder(folder)
    write_files((folder / name, content) for name, content in files.items())
