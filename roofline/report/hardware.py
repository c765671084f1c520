"""Devices, as `roofline hw` shows them."""

from collections.abc import Mapping, Sequence

from roofline.report.document import Document, Table
from roofline.result.analysis import HardwareSummary
from roofline.units import figure

_UNITS = {"fp32": "FP32, CUDA cores", "fp16_cuda": "FP16, CUDA cores"}
_SOURCES = {
    "peak_tflops": "peak rates",
    "bandwidth_gbs": "bandwidth",
    "chip": "SMs, L2 and memory",
    "attainable": "sustained rates",
    "advertised_tops": "advertised TOPS",
    "driver_names": "the driver's names",
    "rated_watts": "rated power",
    "modes": "power modes",
}


def source_label(key: str) -> str:
    """What a key under a hardware file's [sources] is the source of."""
    return _SOURCES.get(key, key.replace("_", " "))


def device_list(devices: Mapping[str, tuple[HardwareSummary, Sequence[str]]]) -> Document:
    def rate(device: HardwareSummary, precision: str) -> str:
        return figure(device.peak_tflops[precision]) if precision in device.peak_tflops else "-"

    rows = [
        [name, device.name, figure(device.bandwidth_gbs), *(rate(device, p) for p in ("fp32", "fp16", "int8"))]
        for name, (device, _) in devices.items()
    ]
    modes = [[name, ", ".join(listed)] for name, (_, listed) in devices.items() if len(listed) > 1]
    return Document(
        "Devices",
        tables=[
            Table(
                "Dense peaks in TFLOP/s or TOP/s, GPU only",
                ["--hw", "Device", ">GB/s", ">FP32", ">FP16", ">INT8"],
                rows,
            ),
            Table("Power modes, as in --hw orin:30w", ["--hw", "Modes"], modes),
        ],
    )


def device_sheet(device: HardwareSummary) -> Document:
    reached = device.attainable
    rows = [
        ["DRAM, GB/s", figure(device.bandwidth_gbs), "", figure(reached.bandwidth_gbs) if reached.bandwidth_gbs else ""]
    ]
    for name, peak in device.peak_tflops.items():
        # FP32 matrix work is measured where it runs: as TF32, if the GPU has that.
        measured = reached.tflops.get(
            "fp32" if name == "tf32" else "" if name == "fp32" and "tf32" in device.peak_tflops else name
        )
        ridge = figure(peak * 1000 / device.bandwidth_gbs)
        rows.append(
            [
                _UNITS.get(name, f"{name.upper()}, tensor cores"),
                figure(peak),
                ridge,
                figure(measured) if measured else "",
            ]
        )
    others = (("L2, GB/s", reached.l2_bandwidth_gbs), ("Empty kernel, µs", reached.launch_us))
    rows += [[name, "", "", figure(value)] for name, value in others if value]
    rows += [["Memory, GB", figure(device.memory_gb), "", ""]] if device.memory_gb else []
    return Document(
        device.name,
        tables=[Table("Dense peaks in TFLOP/s or TOP/s", ["", ">Data sheet", ">Ridge, FLOP/B", ">Attainable"], rows)],
        notes=[
            device.validation,
            *(f"Source of {source_label(key)}: {source}" for key, source in device.sources.items()),
        ],
    )
