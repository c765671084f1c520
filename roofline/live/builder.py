"""Builds an engine with whichever TensorRT is installed: 8.5 and 8.6, 10, 11 or RTX."""

import contextlib
import ctypes
import importlib
import importlib.util
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roofline.errors import RooflineError
from roofline.files import PathLike, write_file
from roofline.ir import Shape
from roofline.live.cache import Cache, fingerprint
from roofline.live.progress import BuildProgress, Progress, reporting
from roofline.target.tensorrt import TENSORRT_10, TENSORRT_11, Release, find_release

if TYPE_CHECKING:  # a process that only runs an engine starts without ONNX
    from roofline.rewrite.editable import Editable

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
Range = tuple[Shape, Shape, Shape]  # min, opt, max: of an input's shape, or of a shape tensor's values


@dataclass(frozen=True)
class BuildOptions:
    profiles: Sequence[Mapping[str, Range]] = ()
    flags: Collection[str] = ()  # of a weakly typed build, such as FP16
    fp32_layers: Collection[str] = ()  # likewise: by their own names, or by those of their outputs
    optimization_level: int | None = None
    timing_cache: PathLike | None = None  # the user's own, in place of ours
    draw: int = 0  # each has a timing cache of its own, and so picks its kernels afresh
    target: str = "CURRENT"  # TensorRT-RTX builds for a named GPU, such as SM86, with none present
    progress: Progress = field(default=lambda message: None)

    def settings(self) -> str:
        """All here that decides the engine."""
        precisions = sorted(self.flags), sorted(self.fp32_layers)
        return repr((self.profiles, precisions, self.optimization_level, self.draw, self.target))


class TensorRT:
    def __init__(self, plugins: Sequence[PathLike] = (), cache: Cache | None = None) -> None:
        name = next((name for name in _MODULES if importlib.util.find_spec(name)), None)
        if name is None:
            raise RooflineError(
                "TensorRT is not installed. Run `pip install tensorrt`; on a Jetson, make the virtual environment with "
                "--system-site-packages. Or run trtexec and give its files to `roofline analyze --profile`."
            )
        try:
            self.trt: Any = importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise RooflineError(f"TensorRT is installed but does not load: {error}. Match it to your CUDA.") from error
        self.version: str = self.trt.__version__
        self.rtx = "rtx" in name
        self.release = installed_release(self.version, rtx=self.rtx)
        self.typed = self.release.strong_typing  # the graph's types decide the precision
        self.plugins = [Path(plugin).resolve() for plugin in plugins]
        self.cache = cache
        self.errors: list[str] = []
        self.building = BuildProgress()
        self.logger = self._logger()
        for plugin in plugins:
            try:
                ctypes.CDLL(str(Path(plugin).resolve()), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise RooflineError(f"Cannot load the plugin library {plugin}: {error}.") from error
        if hasattr(self.trt, "init_libnvinfer_plugins"):
            self.trt.init_libnvinfer_plugins(self.logger, "")

    def _logger(self) -> Any:
        trt, errors = self.trt, self.errors

        def log(_: Any, severity: Any, message: str) -> None:
            self.building.read(message)
            # 8.6 reports errors about a timing cache that it then uses all the same.
            if int(severity) <= int(trt.ILogger.Severity.ERROR) and not re.search("myelinCache|timing cache", message):
                errors.append(message.strip())

        return subclass(trt.ILogger, log=log)

    def failure(self, what: str) -> RooflineError:
        detail = " ".join(dict.fromkeys(self.errors[:3])) or "it gave no reason"
        if "out of memory" in detail.lower() or "OutOfMemory" in detail:
            return RooflineError(f"TensorRT ran out of GPU memory and could not {what}. Use a smaller batch or shape.")
        return RooflineError(f"TensorRT {self.version} could not {what}: {detail[:600]}")

    def build(self, model: "Editable", options: BuildOptions) -> bytes:
        """From the cache, where the same model was built with the same settings."""
        from roofline.rewrite.save import save_model

        with tempfile.TemporaryDirectory() as folder:
            save_model(model, path := Path(folder, "model.onnx"))
            entry = fingerprint(options.settings(), [*sorted(Path(folder).iterdir()), *self.plugins]) + ".engine"
            cache = self.cache if options.timing_cache is None else None  # the user's own timings must be used
            if cache and (plan := cache.read(entry)):
                options.progress("the engine is in the cache")
                return plan
            self.building = BuildProgress()
            with _deferred_interrupt(self.building.interrupted):
                plan = self._build(path, options)
                if cache:
                    cache.write(entry, plan)
        return plan

    def _build(self, path: Path, options: BuildOptions) -> bytes:
        trt = self.trt
        self.errors.clear()
        try:
            builder = trt.Builder(self.logger)
        except TypeError as error:  # how the bindings report a null builder
            raise self.failure("start; check that the driver is new enough for its CUDA") from error
        flags = trt.NetworkDefinitionCreationFlag
        network = builder.create_network(1 << int(flags.STRONGLY_TYPED if self.typed else flags.EXPLICIT_BATCH))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse_from_file(str(path)):
            reasons = " ".join(parser.get_error(index).desc() for index in range(min(parser.num_errors, 2)))
            raise RooflineError(
                f"TensorRT {self.version} cannot import the model: {' '.join([*self.errors[:1], reasons])[:600]} "
                "For an operator that it lacks, load a library with --plugin, or export the model without it."
            )
        config = self._config(builder, network, options)
        with self._timing_cache(config, options), reporting(self.building, options.progress):
            if hasattr(trt, "IProgressMonitor"):
                config.progress_monitor = monitor = self._progress_monitor()  # noqa: F841  it must outlive the build
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise self.failure("build the engine")
        return bytes(plan)

    def _config(self, builder: Any, network: Any, options: BuildOptions) -> Any:
        trt, config = self.trt, builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if hasattr(config, "max_aux_streams"):
            config.max_aux_streams = 0  # layers that overlap have no times of their own
        if options.optimization_level is not None:
            if not hasattr(config, "builder_optimization_level"):
                raise RooflineError(f"TensorRT {self.version} has no optimization levels. They came with 8.6.")
            config.builder_optimization_level = options.optimization_level
        if self.rtx:
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, options.target), 0)
        if not self.typed:
            self._weak_typing(config, network, options)
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        for ranges in options.profiles:
            profile = builder.create_optimization_profile()
            for tensor in inputs:
                if tensor.name in ranges:
                    (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                        tensor.name, *ranges[tensor.name]
                    )
            config.add_optimization_profile(profile)
        return config

    def _weak_typing(self, config: Any, network: Any, options: BuildOptions) -> None:
        trt = self.trt
        # As from TensorRT 10 on, no cuBLAS or cuDNN. But old plugins, such as InstanceNormalization, need them.
        if not any(layer.type == trt.LayerType.PLUGIN_V2 for layer in network):
            external = sum(1 << int(getattr(trt.TacticSource, name)) for name in ("CUBLAS", "CUBLAS_LT", "CUDNN"))
            config.set_tactic_sources(config.get_tactic_sources() & ~external)
        for flag in options.flags:
            if flag not in ("FP16", "INT8"):
                raise RooflineError(f"TensorRT {self.version} has no {flag}. It needs TensorRT 10.")
            config.set_flag(getattr(trt.BuilderFlag, flag))
        for layer in network:
            output = layer.get_output(0) if layer.num_outputs else None
            if output and output.dtype == trt.float32 and {layer.name, output.name} & set(options.fp32_layers):
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
                layer.precision = trt.float32
                layer.set_output_type(0, trt.float32)

    def _progress_monitor(self) -> Any:
        steps: dict[str, int] = {}

        def step_complete(_: Any, phase: str, step: int) -> bool:
            self.building.phase = f"{phase}: {step + 1} of {steps.get(phase, '?')}"
            return not self.building.interrupted.is_set()

        return subclass(
            self.trt.IProgressMonitor,
            phase_start=lambda _, phase, parent, count: steps.update({phase: count}),
            phase_finish=lambda _, phase: None,
            step_complete=step_complete,
        )

    @contextlib.contextmanager
    def _timing_cache(self, config: Any, options: BuildOptions) -> Iterator[None]:
        """Saved after a failed or interrupted build too. TensorRT-RTX times nothing as it builds."""
        if self.rtx:
            yield
        elif (path := options.timing_cache) is not None:
            timings = config.create_timing_cache(Path(path).read_bytes() if Path(path).is_file() else b"")
            if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
                raise RooflineError(f"{path} is not a timing cache of this TensorRT on this GPU. Name another file.")
            yield
            write_file(path, bytes(config.get_timing_cache().serialize()))
        elif self.cache is not None:
            # A low level tries fewer tactics, so its winners must not stand in for a higher level's.
            level = getattr(config, "builder_optimization_level", 3)
            entry = f"level-{level}-draw-{options.draw}.timings" if options.draw else f"level-{level}.timings"
            timings = config.create_timing_cache(self.cache.read(entry) or b"")
            if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
                timings = config.create_timing_cache(b"")
                config.set_timing_cache(timings, ignore_mismatch=False)
            self.errors.clear()
            yield
            ours = config.get_timing_cache()
            if theirs := config.create_timing_cache(self.cache.read(entry) or b""):  # another run may have added some
                ours.combine(theirs, False)
            self.cache.write(entry, bytes(ours.serialize()))
        else:
            yield


def installed_release(version: str, *, rtx: bool) -> Release:
    """A release that we have no rules for follows those of its neighbour."""
    if rtx:
        return find_release("rtx")
    major, minor = (int(part) for part in version.split(".")[:2])
    if (major, minor) < (8, 5):
        raise RooflineError(f"TensorRT {version} is too old to drive: 8.5 is the first. Use trtexec with it.")
    if major > TENSORRT_11.version[0]:
        return TENSORRT_11
    return find_release("8.6" if 8 < major < TENSORRT_10.version[0] else f"{major}.{minor}")


@contextlib.contextmanager
def _deferred_interrupt(interrupted: threading.Event) -> Iterator[None]:
    """TensorRT swallows an exception in a callback, so Ctrl-C is noted and raised afterwards. A second one kills."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if interrupted.is_set():  # in place of the failure that a stopped build reports
            raise KeyboardInterrupt


def subclass(interface: Any, **methods: Callable[..., Any]) -> Any:
    """An object for one of TensorRT's callback interfaces, which exist only once it is imported."""
    return type("Callbacks", (interface,), {"__init__": lambda self: interface.__init__(self), **methods})()
