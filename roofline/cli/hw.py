import sys
from pathlib import Path
from typing import Annotated

from roofline.cli import options as o
from roofline.cli.console import show, status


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
    from roofline.live.probe import probe, to_toml

    will_write(output)
    with status() as progress:
        hardware = probe(hw, progress=progress)
    write_file(output, to_toml(hardware))
    print(f"Wrote {output}. Give it to --hw.", file=sys.stderr)
    show(hardware.summary())
