"""A device's ceilings, from a TOML file of ours or the user's."""

import difflib
import functools
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from roofline.errors import RooflineError
from roofline.files import FromFiles, PathLike, note_read, read_text, tracked
from roofline.result.analysis import Attainable, HardwareSummary
from roofline.target.constants import REFERENCE_MHZ, Constants
from roofline.terms import DType

Positive = Annotated[float, msgspec.Meta(gt=0)]
_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
FOLDER = next(folder for folder in (_PACKAGE / "hardware", _PACKAGE.parent / "hardware") if folder.is_dir())
PEAKS = ("fp32", "fp16_cuda", "tf32", "fp16", "bf16", "fp8", "int8", "fp4")
_BRANDING = re.compile("nvidia|geforce|tesla|jetson|tensorcore|gpu|developerkit|devkit|module|^mode")
# Of the data sheet, where a device has no measured figure: typical of those that have one.
_SUSTAINED_MATRIX, _SUSTAINED_BANDWIDTH = 0.8, 0.88
_L2_GBS_PER_TFLOPS = 53  # the H100's, by `hw probe`
_LANES = 128  # FP32 units in an SM. The T4 and the A100 have half as many, so their files give their clock
_LOWEST_MHZ = 10  # below this, a clock was given in GHz
_UNVALIDATED = "The forecast is not validated on this device."


@dataclass(frozen=True, eq=False, kw_only=True)
class Hardware(FromFiles):
    name: str
    bandwidth_gbs: Positive
    peak_tflops: dict[str, Positive]  # dense; fp32 and fp16_cuda are CUDA cores, the rest tensor cores
    architecture: str = "default"  # whose forecast constants to start from
    serving: str = ""  # whose constants for a language-model server's kernels `llm` takes over those
    sms: Annotated[int, msgspec.Meta(gt=0)] | None = None
    clock_mhz: Positive | None = None  # of the SMs
    l2_mib: Positive | None = None
    memory_gb: Positive | None = None
    rated_watts: Positive | None = None  # the most that the module or card draws, whatever its mode; it ranks them
    advertised_tops: Positive | None = None
    advertised_as: str = ""  # what the advertised figure includes
    driver_names: tuple[str, ...] = ()  # exactly as CUDA reports them
    validation: str = _UNVALIDATED
    attainable: Attainable = Attainable()
    forecast: Constants = Constants()
    releases: dict[str, dict[str, Positive]] = field(default_factory=dict)  # factors on those constants, by TensorRT
    sources: dict[str, str] = field(default_factory=dict)

    def under(self, generation: str) -> "Hardware":
        """With its constants for one generation of TensorRT."""
        return _with_factors(self, generation) if generation in self.releases else self

    def supports(self, precision: str) -> bool:
        return precision == "fp32" or ("fp16" if precision == "int4" else precision) in self.peak_tflops

    def require(self, precision: str) -> None:
        if not self.supports(precision):
            has = ", ".join(name for name in ("fp32", "fp16", "bf16", "int8", "fp8") if self.supports(name))
            raise RooflineError(f"{self.name} has no {precision.upper()}. It has: {has}.")

    def matrix_tflops(self, precision: str) -> float:
        """TensorRT runs FP32 matrix work as TF32 where the GPU has it."""
        self.require(precision)
        peaks = self.peak_tflops
        return peaks.get("tf32", peaks["fp32"]) if precision == "fp32" else peaks[precision]

    def on_tensor_cores(self, precision: str) -> bool:
        return self.matrix_tflops(precision) > self.vector_tflops(precision)

    def vector_tflops(self, precision: str) -> float:
        peaks = self.peak_tflops
        return peaks["fp32"] if precision == "fp32" else peaks.get("fp16_cuda", peaks["fp32"])

    def sustained_tflops(self, precision: str) -> float:
        """Power and clocks cap every tensor-core type alike, so a measured FP16 rate speaks for those not measured."""
        measured = self.attainable.tflops
        if precision in measured:
            return measured[precision]
        if self.on_tensor_cores(precision) and DType.FP16 in measured and self.supports(DType.FP16):
            return self.matrix_tflops(precision) * measured[DType.FP16] / self.peak_tflops[DType.FP16]
        return self.matrix_tflops(precision) * _SUSTAINED_MATRIX

    @functools.cached_property
    def sustained_bandwidth_gbs(self) -> float:
        return self.attainable.bandwidth_gbs or self.bandwidth_gbs * _SUSTAINED_BANDWIDTH

    @functools.cached_property
    def l2_bandwidth_gbs(self) -> float:
        """Where it was not measured, it follows the number of SMs and their clock, as their FP16 rate does."""
        found = self.attainable.l2_bandwidth_gbs or _L2_GBS_PER_TFLOPS * self.vector_tflops(DType.FP16)
        return max(found, self.forecast.l2_speedup * self.sustained_bandwidth_gbs)

    @functools.cached_property
    def pace(self) -> float:
        """How many times as long a wait inside a kernel is as at the constants' clock."""
        if self.clock_mhz is None and self.sms is None:
            return 1.0
        return REFERENCE_MHZ / (self.clock_mhz or self.peak_tflops["fp32"] * 1e6 / (2 * _LANES * (self.sms or 1)))

    def summary(self) -> HardwareSummary:
        precisions = [name for name in ("fp32", "fp16", "bf16", "int8", "fp8", "fp4") if self.supports(name)]
        return HardwareSummary(
            name=self.name,
            bandwidth_gbs=self.bandwidth_gbs,
            peak_tflops=self.peak_tflops,
            matrix_tflops={name: self.matrix_tflops(name) for name in precisions},
            attainable=self.attainable,
            memory_gb=self.memory_gb,
            l2_bandwidth_gbs=self.l2_bandwidth_gbs if self.l2_mib else None,
            validation=self.validation,
            sources=self.sources,
        )


@functools.lru_cache(maxsize=256)
def _with_factors(hardware: Hardware, generation: str) -> Hardware:
    factors = hardware.releases[generation].items()
    scaled = {name: getattr(hardware.forecast, name) * factor for name, factor in factors}
    return replace(hardware, forecast=replace(hardware.forecast, **scaled), releases={})


HardwareSource = PathLike | Hardware


def load_hardware(source: HardwareSource) -> Hardware:
    """By name, such as `a100` or `orin:30w`, or from a TOML file."""
    if isinstance(source, Hardware):
        note_read(*source.files_read)
        return source
    name, mode = _name_and_mode(source)
    built_in = _built_in_name(source)
    return _built_in(built_in, mode) if built_in else _from_file(name, mode)


def _name_and_mode(source: PathLike) -> tuple[str, str]:
    text = str(source).strip()
    return (match[1], match[2]) if (match := re.fullmatch(r"(.+):([\w -]+)", text)) else (text, "")


def _built_in_name(source: PathLike) -> str | None:
    """None for a user's file."""
    name = _name_and_mode(source)[0]
    if name.lower() in device_names():
        return name.lower()
    if isinstance(source, str) and not name.lower().endswith(".toml") and not Path(name).is_file():
        return _by_alias(name)
    return None


@tracked
def _from_file(path: str, mode: str) -> Hardware:
    return _parse(_read(Path(path)), path, mode)


@functools.cache
def device_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))


def modes(name: str) -> tuple[str, ...]:
    return tuple(_read(FOLDER / f"{name}.toml").get("modes", ()))


@functools.cache
def serving_hardware(hardware: Hardware) -> Hardware:
    """With the constants of a language-model server's kernels, which are not TensorRT's, where its chip has them."""
    if not hardware.serving:
        return hardware
    files = {path.stem: path for path in (FOLDER / "serving").glob("*.toml")}
    if hardware.serving not in files:
        raise RooflineError(f"{hardware.name}: `serving` must be one of {', '.join(sorted(files))}.")
    return replace(hardware, forecast=replace(hardware.forecast, **_read(files[hardware.serving])), releases={})


def power_modes(source: HardwareSource) -> dict[str, Hardware]:
    """A device in each of its modes, by how `--hw` names it. None if `source` names a mode already."""
    if isinstance(source, Hardware) or _name_and_mode(source)[1]:
        return {}
    name = _name_and_mode(source)[0]
    built_in = _built_in_name(source)
    known = modes(built_in) if built_in else _read(Path(name)).get("modes", ())
    return {f"{built_in or name}:{mode}": load_hardware(f"{built_in or name}:{mode}") for mode in known}


def by_driver_name(reported: str) -> str | None:
    """Only an exact name will do: an A10G is not an A10, nor an H100 NVL an H100."""
    return next((name for name in device_names() if reported in _built_in(name, "").driver_names), None)


def _by_alias(given: str) -> str:
    aliases = {}
    for name in device_names():
        table = _read(FOLDER / f"{name}.toml")
        for alias in (name, table["name"].partition(",")[0], *table.get("aliases", ()), *table.get("driver_names", ())):
            aliases[_essence(alias)] = name
    if "," in given:
        raise RooflineError(f"--hw takes one device here, not {given}. For several, use `roofline sweep`.")
    if _essence(given) in aliases:
        return aliases[_essence(given)]
    near = dict.fromkeys(aliases[match] for match in difflib.get_close_matches(_essence(given), aliases, 3, 0.5))
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise RooflineError(f"No device is called {given!r}.{hint} See `roofline hw list`, or give a TOML file.")


def _essence(name: str) -> str:
    """What is left of a name without its brand, its case and its spacing."""
    return _BRANDING.sub("", re.sub(r"[\W_]+", "", name.lower()))


@functools.cache
def _built_in(name: str, mode: str) -> Hardware:
    return _parse(_read(FOLDER / f"{name}.toml"), name, mode)


def _read(path: Path) -> dict[str, Any]:
    try:
        table: dict[str, Any] = msgspec.toml.decode(read_text(path, limit_mib=1))
    except msgspec.DecodeError as error:
        raise RooflineError(f"{path} is not valid TOML: {error}.") from error
    return table


def _parse(table: dict[str, Any], where: str, mode: str) -> Hardware:
    known_modes = table.pop("modes", {})
    table.pop("aliases", None)
    if mode:
        if not isinstance(known_modes, dict):
            raise RooflineError(f"{where}: `modes` must hold a table for each mode, such as [modes.30w].")
        mode = next((known for known in known_modes if _essence(known) == _essence(mode)), mode)
        if not isinstance(known_modes.get(mode), dict):
            listed = f"Its modes are: {', '.join(known_modes)}." if known_modes else "It has no power modes."
            raise RooflineError(f"{where} has no mode {mode!r}. {listed}")
        table = _overlaid(table, known_modes[mode])
    architectures = {path.stem: path for path in (FOLDER / "architectures").glob("*.toml")}
    architecture = table["architecture"] = str(table.get("architecture", "default")).lower()
    if architecture not in architectures:
        raise RooflineError(f"{where}: `architecture` must be one of {', '.join(sorted(architectures))}.")
    table = _overlaid(_read(architectures[architecture]), _overlaid(_probed(table), table))
    tile_reuse = table["forecast"].pop("tile_reuse", None) if isinstance(table["forecast"], dict) else None
    _refuse_unknown_keys(where, "", table, Hardware.__annotations__)
    for section, keys in (
        ("peak_tflops", PEAKS),
        ("attainable", Attainable.__annotations__),
        ("forecast", Constants.__annotations__),
    ):
        _refuse_unknown_keys(where, f"{section}.", table.get(section), keys)
    releases = table.get("releases")
    _refuse_unknown_keys(where, "releases.", releases, ("8", "10", "rtx"))
    for generation, factors in releases.items() if isinstance(releases, dict) else ():
        _refuse_unknown_keys(where, f"releases.{generation}.", factors, Constants.__annotations__)
    try:
        hardware = msgspec.convert(table, Hardware)
    except msgspec.ValidationError as error:
        raise RooflineError(f"{where}: {str(error).replace('$.', '')}.") from error
    if "fp32" not in hardware.peak_tflops:
        raise RooflineError(f"{where}: [peak_tflops] needs `fp32`, the rate of the CUDA cores.")
    _refuse_bad_numbers(where, table)
    if hardware.clock_mhz and hardware.clock_mhz < _LOWEST_MHZ:
        raise RooflineError(f"{where}: `clock_mhz` is {hardware.clock_mhz:g}. Give it in MHz, not GHz.")
    for low in (name for name in Constants.__annotations__ if name.endswith("low")):
        high = low.replace("low", "high")
        if getattr(hardware.forecast, low) > getattr(hardware.forecast, high):
            raise RooflineError(f"{where}: `forecast.{low}` is above `forecast.{high}`.")
    return hardware if tile_reuse is None else _with_tile_reuse(hardware, tile_reuse, where)


def _with_tile_reuse(hardware: Hardware, side: Any, where: str) -> Hardware:
    """An earlier release's constant: a square tile this wide spent as long loading as multiplying."""
    if not isinstance(side, int | float) or not 0 < side < 1e6:
        raise RooflineError(f"{where}: `forecast.tile_reuse` must be a number above 0 and below a million.")
    rate = hardware.sustained_tflops(DType.FP16 if hardware.supports(DType.FP16) else DType.FP32)
    share = 2 * rate * 1000 / (side * hardware.l2_bandwidth_gbs)
    return replace(hardware, forecast=replace(hardware.forecast, loading=share, sm_loading=share))


def _probed(table: dict[str, Any]) -> dict[str, Any]:
    """A measured launch cost stands in for the architecture's."""
    attainable = table.get("attainable")
    measured = isinstance(attainable, dict) and "launch_us" in attainable
    return {"forecast": {"launch_us": table["attainable"]["launch_us"]}} if measured else {}


def _overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        k: _overlaid(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | changes | nested


def _refuse_unknown_keys(where: str, prefix: str, table: object, known: Any) -> None:
    """A misspelt key would silently leave a default in force."""
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            near = difflib.get_close_matches(key.lower(), known, 1)
            hint = f"Did you mean `{near[0]}`?" if near else f"The keys there are: {', '.join(known)}."
            if prefix and key in Hardware.__annotations__:
                hint = "Move it above the first [section]."
            raise RooflineError(f"{where}: unknown key `{prefix}{key}`. {hint}")


def _refuse_bad_numbers(where: str, table: dict[str, Any]) -> None:
    for key, value in table.items():
        if isinstance(value, dict):
            _refuse_bad_numbers(where, value)
        elif isinstance(value, int | float) and not (math.isfinite(value) and 0 < value < 1e6):
            raise RooflineError(
                f"{where}: `{key}` is {value}. It must be above 0 and below a million, in its own unit."
            )
