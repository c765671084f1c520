"""Which GPU this is, and what state it was in while it was timed."""

import contextlib
import re
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roofline.errors import RooflineError
from roofline.live.cache import Cache, user_cache
from roofline.target.hardware import Hardware, by_driver_name, load_hardware

# NVML's reasons for holding clocks down, by bit.
_THROTTLES = {0x4: "its power cap", 0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}


def identify(name: str, sms: int, memory_bytes: int, root: Path = Path("/")) -> Hardware:
    return load_hardware(identified_name(name, sms, memory_bytes, root))


def identified_name(name: str, sms: int, memory_bytes: int, root: Path = Path("/")) -> str:
    """As `--hw` takes it."""
    known = by_driver_name(name) or (_jetson(memory_bytes, root) if name in ("Orin", "NVIDIA Thor") else None)
    with contextlib.suppress(RooflineError):  # a power mode that we have no figures for
        if known and load_hardware(known).sms == sms:
            return known
    raise RooflineError(
        f"This GPU ({name}, {sms} SMs) is not a device, or in a power mode, that roofline can identify. "
        "Name it with --hw: see `roofline hw list`, or write a file for it with `roofline hw probe`."
    )


def _jetson(memory_bytes: int, root: Path) -> str | None:
    """Every Orin calls itself "Orin". The board's model and its power mode tell them apart."""
    try:
        board = (root / "proc/device-tree/model").read_text()
        status = (root / "var/lib/nvpmodel/status").read_text()
        config = (root / "etc/nvpmodel.conf").read_text()
    except OSError:
        return None
    active = re.search(r"pmode:0*(\d+)", status)
    mode = active and re.search(rf"^<\s*POWER_MODEL\s+ID={active[1]}\s+NAME=(?:MODE_)?(\w+)", config, re.MULTILINE)
    if not mode:
        return None
    gib = memory_bytes / 2**30
    if "Thor" in board:
        return "thor" if mode[1] == "MAXN" else None
    if "AGX Orin" in board and "Industrial" not in board:
        # The 32 GB developer kit has all 16 SMs, so it fails the check of the SMs and needs --hw.
        return f"{'orin' if gib > 40 else 'orin-32gb'}:{mode[1]}"
    if "Orin NX" in board:
        return f"{'orin-nx' if gib > 10 else 'orin-nx-8gb'}:{mode[1]}"
    if "Orin Nano" in board and 5 < gib < 10:  # its carrier board also takes an NX, and says the same
        return f"{'orin-nano-super' if 'Super' in board else 'orin-nano'}:{mode[1]}"
    return None


@dataclass
class Conditions:
    busy_before: int | None = None  # percent
    samples: list[tuple[int, int, float, int]] = field(default_factory=list)  # SM MHz, memory MHz, watts, throttle bits

    def record(self) -> dict[str, Any]:
        if not self.samples:
            return {}
        sm, memory, watts, bits = zip(*self.samples)
        return {
            "sm_clock_mhz": statistics.median(sm),
            "lowest_sm_clock_mhz": min(sm),
            "memory_clock_mhz": statistics.median(memory),
            "power_w": round(statistics.median(watts), 1),
            "throttled_by": sorted({why for bit, why in _THROTTLES.items() if any(b & bit for b in bits)}),
            "utilization_before_percent": self.busy_before,
        }

    def notes(self) -> list[str]:
        if not (record := self.record()):
            return ["NVML gave no clocks or power here, so throttling cannot be ruled out."]
        notes = []
        if record["throttled_by"]:
            reasons = " and ".join(record["throttled_by"])
            notes.append(f"The GPU was throttled by {reasons}, down to {record['lowest_sm_clock_mhz']} MHz.")
        if self.busy_before:
            notes.append(f"The GPU was {self.busy_before}% busy with other work, so these times are too long.")
        return notes


def _throttle_bits(pynvml: Any, handle: Any) -> int:
    """NVML renamed this call with driver 535, and is to remove the old name."""
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    except pynvml.NVMLError_FunctionNotFound:
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


@contextlib.contextmanager
def watching(pci_bus_id: str) -> Iterator[Conditions]:
    """Samples the GPU in the background. On an Orin NVML answers almost nothing, and then there are no samples."""
    conditions = Conditions()
    try:
        import pynvml
    except ImportError:
        yield conditions
        return
    stop = threading.Event()

    def sample() -> None:
        with contextlib.suppress(pynvml.NVMLError):
            while not stop.wait(0.05):
                sm_mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
                memory_mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM)
                watts = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
                conditions.samples.append((sm_mhz, memory_mhz, watts, _throttle_bits(pynvml, handle)))

    thread = threading.Thread(target=sample, daemon=True)
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        # NVML averages over up to a second, so our own build shows at first.
        deadline = time.monotonic() + 1.5
        while (busy := pynvml.nvmlDeviceGetUtilizationRates(handle).gpu) > 5 and time.monotonic() < deadline:
            time.sleep(0.1)
        conditions.busy_before = busy if busy > 5 else 0
        thread.start()
    try:
        yield conditions
    finally:
        stop.set()
        if thread.is_alive():
            thread.join()


def cache_for(name: str, sms: int, hardware: Hardware, tensorrt: str) -> Cache:
    """One for all the commands that build on this GPU. A Jetson's power modes differ only in the hardware's name."""
    return user_cache(name, f"{sms} SMs", hardware.name, "TensorRT", tensorrt)
