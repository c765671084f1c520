"""Runs a saved engine in a process of its own: under Nsight Compute, or traced.

CUPTI cannot be unloaded, would slow what is timed next, and can crash on a driver that it does not know.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roofline.errors import RooflineError
from roofline.files import exiting_on_sigterm
from roofline.ir import Array
from roofline.live.builder import TensorRT
from roofline.live.cache import Cache
from roofline.live.cuda import Gpu
from roofline.live.cupti import Tracer
from roofline.live.timing import executing
from roofline.trt.ncu import NO_PERMISSION
from roofline.trt.profilers import ncu_options

_NCU_FOLDERS = ("/usr/local/cuda/bin", "/opt/nvidia/nsight-compute/*", "/usr/local/NVIDIA-Nsight-Compute*")
_LONGEST_TRACE_S = 300  # it takes a few seconds, but CUPTI can hang
_WARM_RUNS = 3  # so that L2 holds what it holds in steady use


@dataclass(frozen=True)
class Job:
    engine: Path
    feeds: Mapping[str, Array]
    plugins: Sequence[Path]
    cache: Cache | None


def trace_kernels(job: Job) -> bytes:
    """The content of kernels.json."""
    return _run(job, "trace", ())


def find_ncu() -> str:
    installed = [path for folder in _NCU_FOLDERS for path in sorted(Path("/").glob(folder[1:]), reverse=True)]
    found = shutil.which("ncu") or shutil.which("ncu", path=os.pathsep.join(map(str, installed)))
    if found is None:
        raise RooflineError(
            "--counters needs Nsight Compute, and `ncu` is not on the PATH. It comes with the CUDA Toolkit and JetPack."
        )
    return found


def count_kernels(job: Job, ncu: str, *, integrated: bool) -> bytes:
    """The content of ncu.csv."""
    options = ncu_options(integrated=integrated)
    return _run(job, "count", [ncu, "--profile-from-start", "off", *options, "--log-file", "output"])


def _run(job: Job, task: str, profiler: Sequence[str]) -> bytes:
    with exiting_on_sigterm(), tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        try:
            process = subprocess.run(
                [*profiler, sys.executable, "-c", f"from roofline.live.child import main; main({task!r})"],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
                timeout=None if profiler else _LONGEST_TRACE_S,
            )
        except subprocess.TimeoutExpired as error:
            raise RooflineError(f"it had not finished after {_LONGEST_TRACE_S} s") from error
        path = Path(folder, "output")
        output = path.read_bytes() if path.exists() else b""
    said = (process.stdout + process.stderr + output).decode(errors="replace")
    if "ERR_NVGPUCTRPERM" in said:
        raise RooflineError(NO_PERMISSION)
    if process.returncode or not output or b"==ERROR==" in output:
        errors = [line.removeprefix("==ERROR== ") for line in said.splitlines() if line.startswith("==ERROR==")]
        last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise RooflineError((errors or last_words or [f"it ended with status {process.returncode}"])[0][:300])
    return output


def main(task: str) -> None:
    job: Job = pickle.loads(Path("job").read_bytes())
    try:
        tracer = Tracer() if task == "trace" else None
        with (
            Gpu() as gpu,
            executing(TensorRT(job.plugins, job.cache), gpu, job.engine.read_bytes(), job.feeds) as engine,
        ):
            if tracer:
                engine.warm_up()
                Path("output").write_text(json.dumps(tracer.trace(engine), indent=0))
                return
            for _ in range(_WARM_RUNS):
                engine.run()
            gpu.call("cuProfilerStart")
            engine.run()
            gpu.call("cuProfilerStop")
    except RooflineError as error:
        sys.exit(str(error))
