"""What is kept of an engine that was timed."""

from dataclasses import dataclass

from roofline.live.device import Conditions, watching
from roofline.live.timing import TIMED_S, Execution, Latency
from roofline.result.saved import to_json


@dataclass(frozen=True)
class Timing:
    latency: Latency
    conditions: Conditions
    files: dict[str, bytes]  # by their names in a measurement folder

    def record(self) -> dict[str, object]:
        """Its part of run.json."""
        latencies = {"latency_ms": self.latency.stream_ms, "latency_cuda_graph_ms": self.latency.graph_ms}
        return {**latencies, "conditions": self.conditions.record()}


def time_engine(execution: Execution, pci_bus_id: str, seconds: float = TIMED_S) -> Timing:
    """The profiler comes last, as it slows the engine and cannot be taken off."""
    with watching(pci_bus_id) as conditions:
        execution.warm_up()
        latency = execution.latency(seconds)
    files = {"layers.json": execution.layer_info().encode(), "profile.json": to_json(execution.profile())}
    return Timing(latency, conditions, files)
