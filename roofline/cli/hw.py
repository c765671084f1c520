import sys
from pathlib import Path
from typing import Annotated

from roofline.cli import options as o
from roofline.cli.console import show, status
from roofline.cli.progress import logged_status
from roofline.errors import RooflineError


def list_devices() -> None:
    """The built-in devices, with their dense peaks."""
    from roofline.report.hardware import device_list
    from roofline.target.hardware import device_names, load_hardware, modes

    show(device_list({name: (load_hardware(name).summary(), modes(name)) for name in device_names()}))


def show_device(name: Annotated[str, o.argument("NAME|FILE")], json: o.Json = None) -> None:
    """One device's ceilings, and where each figure comes from."""
    from roofline.target.hardware import load_hardware

    show(load_hardware(name).summary(), json=json)


def probe(
    output: Annotated[Path, o.option("-o", "--output", help="The hardware file to write.")] = Path("probed.toml"),
    hw: Annotated[str | None, o.option("--hw", help="This GPU, where it cannot be identified.")] = None,
) -> None:
    """Measure the ceilings that this GPU really reaches, and write a file that --hw takes."""
    from roofline.files import will_write, write_file
    from roofline.live.probe import probe
    from roofline.target.save import to_toml

    will_write(output)
    with status() as progress:
        hardware = probe(hw, progress=progress)
    write_file(output, to_toml(hardware, constants=False))
    print(f"Wrote {output}. Give it to --hw.", file=sys.stderr)
    show(hardware.summary())


def calibrate(
    output: Annotated[
        Path | None, o.option("-o", "--output", help="The hardware file to write; calibrated.toml by default.")
    ] = None,
    hw: Annotated[str | None, o.option("--hw", metavar="BASE", help="The device and power mode to start from.")] = None,
    export: Annotated[
        Path | None, o.option("--export", metavar="FOLDER", help="Only write graphs and a script.")
    ] = None,
    timed: Annotated[Path | None, o.option("--from", metavar="FOLDER", help="Fit to what that script left.")] = None,
    tensorrt: Annotated[str | None, o.option("--tensorrt", help="With --export: the target's TensorRT.")] = None,
    minutes: Annotated[float | None, o.option("--minutes", help="How long to time graphs; 10 by default.")] = None,
) -> None:
    """Fit the forecast to this GPU, or with --export and --from to one that has only trtexec."""
    from roofline.files import will_write, write_file
    from roofline.fitting.calibration import calibrate_from
    from roofline.fitting.export import export_suite
    from roofline.fitting.suite import MINUTES
    from roofline.live.calibrate import calibrate
    from roofline.report.text import printable
    from roofline.target.hardware import device_names
    from roofline.target.save import to_toml
    from roofline.target.tensorrt import DEFAULT_RELEASE

    if export and timed:
        raise RooflineError("Give --export first, and --from once its script has run.")
    if tensorrt and not export:
        raise RooflineError("--tensorrt goes with --export. Timings name their own TensorRT.")
    if timed and minutes is not None:
        raise RooflineError("--minutes does not go with --from, which times nothing. Give the script more seconds.")
    minutes = MINUTES if minutes is None else minutes
    if export:
        if output:
            raise RooflineError("-o goes with --from. --export writes only its folder.")
        if hw is None:
            raise RooflineError("--export needs --hw: the device and power mode that will run the script.")
        script = export_suite(export, hw, tensorrt or DEFAULT_RELEASE, minutes=minutes)
        print(printable(f"Copy {export} to the device and run `sh {script.name}` in it. Then give it to --from."))
        return
    output = output or Path("calibrated.toml")
    if str(output).lower() in device_names():
        raise RooflineError(f"--hw {output} would mean the built-in device. Name the file {output}.toml.")
    will_write(output)
    folder = timed or output.with_suffix(".timings")
    if folder == output:
        raise RooflineError(f"The timings go in {folder}. Name the file {output.with_suffix('.toml')}.")
    with logged_status() as progress:
        found = calibrate_from(folder, hw) if timed else calibrate(folder, hw, minutes=minutes, progress=progress)
    write_file(output, to_toml(found.hardware, constants=True))
    for problem in found.problems:
        print(printable(f"Left out {problem}"), file=sys.stderr)
    print(printable(f"{found.hardware.name}: fitted to {found.layers} layers of {found.graphs} graphs, in {folder}."))
    print(f"Error on whole graphs:  {found.graph_error_before:.0%} before, {found.graph_error:.0%} on those left out.")
    print(f"Error on single layers: {found.layer_error_before:.0%} before, {found.layer_error:.0%} on those left out.")
    if found.graph_error >= found.graph_error_before:
        print("That shows no gain yet. Time more graphs before you rely on it.")
    print(printable(f"Wrote {output}. Give it to --hw, with --tensorrt {found.tensorrt}."))
