"""Traces an engine's kernels through CUPTI, NVIDIA's tracing interface."""

import contextlib
import difflib
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roofline.errors import RooflineError
from roofline.grouping import grouped
from roofline.live.timing import Execution

_LAUNCHES = 25
_UNCOUNTED_LAUNCHES = 10  # the first ones upload the graph
_BUFFER_BYTES = 8 << 20


@dataclass(frozen=True)
class Activity:
    """A kernel or a copy on the GPU. Times are in nanoseconds."""

    name: str
    blocks: int
    threads: int
    start: int
    end: int
    call: int  # the CUDA call that launched it


@dataclass
class NvtxRange:
    domain: str = ""
    name: str = ""
    start: int = 0
    end: int = 0


class Tracer:
    """Make it before TensorRT loads, which looks only once for a listener to its NVTX ranges."""

    def __init__(self) -> None:
        try:
            from cupti import cupti
        except ImportError as error:
            raise RooflineError('cupti-python does not load: install roofline with its "measure" extra') from error
        self.cupti = cupti
        self.enabled: list[str] = []
        self.activities: list[Activity] = []
        self.calls: dict[int, int] = {}  # when each was made
        self.ranges: dict[int, NvtxRange] = defaultdict(NvtxRange)
        cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._collect)
        # The ranges must go to the very library that the bindings chose.
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/libcupti.so" in line:
                os.environ["NVTX_INJECTION64_PATH"] = line[line.index("/") :]

    def _collect(self, records: list[Any]) -> None:
        kinds = self.cupti.ActivityKind
        for record in records:
            if record.kind == kinds.CONCURRENT_KERNEL:
                blocks = record.grid_x * record.grid_y * record.grid_z
                threads = record.block_x * record.block_y * record.block_z
                self.activities.append(
                    Activity(record.name, blocks, threads, record.start, record.end, record.correlation_id)
                )
            elif record.kind == kinds.MEMCPY:
                self.activities.append(Activity("[CUDA memcpy]", 0, 0, record.start, record.end, record.correlation_id))
            elif record.kind != kinds.MARKER:
                self.calls[record.correlation_id] = record.start
            elif record.flags_ & self.cupti.ActivityFlag.MARKER_START:
                self.ranges[record.id] = NvtxRange(record.domain, record.name, record.timestamp)
            else:
                self.ranges[record.id].end = record.timestamp

    def _enable(self, *kinds: str) -> None:
        for kind in kinds:
            self.cupti.activity_enable(getattr(self.cupti.ActivityKind, kind))
            self.enabled.append(kind)

    def _stop(self) -> None:
        while self.enabled:
            self.cupti.activity_disable(getattr(self.cupti.ActivityKind, self.enabled.pop()))
        self.ranges.clear()

    def _take(self) -> list[Activity]:
        self.cupti.activity_flush_all(1)
        taken, self.activities = self.activities, []
        return sorted(taken, key=lambda activity: activity.start)

    def trace(self, execution: Execution) -> dict[str, Any]:
        """The content of kernels.json, for an engine that is warmed up."""
        self._enable("CONCURRENT_KERNEL", "MEMCPY")  # to trace a fill would take longer than the fill
        with execution.gpu.graph(execution.enqueue) as launch:
            if launch is None:
                raise RooflineError("the engine cannot be captured as a CUDA graph")
            for _ in range(_UNCOUNTED_LAUNCHES + _LAUNCHES):
                launch()
            execution.gpu.synchronize()
        activities = self._take()
        size, rest = divmod(len(activities), _UNCOUNTED_LAUNCHES + _LAUNCHES)
        if rest or not size:
            raise RooflineError("the launches did not all run the same kernels" if size else "CUPTI recorded none")
        launches = [activities[i : i + size] for i in range(_UNCOUNTED_LAUNCHES * size, len(activities), size)]
        # A graph has no NVTX ranges, so one plain run tells each kernel's layer.
        self._enable("MARKER", "DRIVER")
        with contextlib.suppress(NotImplementedError):  # cupti-python 12.8 lacks it
            self._enable("RUNTIME")
        execution.run()
        labelled = self._take()
        labels = [labels_at(self.calls.get(activity.call, 0), list(self.ranges.values())) for activity in labelled]
        self._stop()
        return summarize(launches, labelled, labels)


def labels_at(time: int, ranges: list[NvtxRange]) -> dict[str, str]:
    """TensorRT names the layer. Inside an opaque region, its compiler names the step."""
    around = sorted((r for r in ranges if r.start <= time <= r.end), key=lambda r: r.start)
    innermost = {r.domain: r.name for r in around}
    labels = {"layer": innermost.get("TensorRT"), "step": innermost.get("myelin-exec")}
    return {key: name for key, name in labels.items() if name}


def summarize(launches: list[list[Activity]], labelled: list[Activity], labels: list[dict[str, str]]) -> dict[str, Any]:
    """Each kernel's median duration and the gap before it, over the launches that ran the same kernels."""
    launches = max(grouped(launches, lambda launch: tuple(a.name for a in launch)), key=len)
    kernels: list[dict[str, Any]] = []
    for index, first in enumerate(launches[0]):
        durations = [launch[index].end - launch[index].start for launch in launches]
        gaps = [launch[index].start - launch[index - 1].end if index else 0 for launch in launches]
        kernels.append(
            {
                "name": first.name,
                "blocks": first.blocks,
                "threads": first.threads,
                "us": statistics.median(durations) / 1000,
                "gap_us": statistics.median(gaps) / 1000,
            }
        )
    # A graph may run a copy as a kernel of another name.
    names = [a.name for a in labelled], [a.name for a in launches[0]]
    for _, start, end, first_kernel, last_kernel in difflib.SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        if end - start == last_kernel - first_kernel:
            for kernel, label in zip(kernels[first_kernel:last_kernel], labels[start:end]):
                kernel.update(label)
    spans = [max(a.end for a in launch) - launch[0].start for launch in launches]
    return {"span_ms": statistics.median(spans) / 1e6, "kernels": kernels}
