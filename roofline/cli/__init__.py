"""The command line: one thin module for each command. Each imports its work only when it runs."""

import codecs
import errno
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from roofline import __version__
from roofline.cli import analyze, diff, hw, llm, measure, quantize, report, size, sweep
from roofline.cli.command import command
from roofline.errors import RooflineError
from roofline.files import tracking
from roofline.report.text import printable

app = click.Group(
    "roofline",
    help="What limits an ONNX model on an NVIDIA GPU, and where INT8 or FP16 pays.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
click.version_option(__version__, message="roofline %(version)s")(app)
for _function in (
    analyze.analyze,
    measure.measure,
    quantize.quantize,
    sweep.sweep,
    size.size,
    llm.llm,
    diff.diff,
    report.report,
):
    app.add_command(command(_function))
_hw = [command(hw.list_devices, "list"), command(hw.show_device, "show"), command(hw.probe), command(hw.calibrate)]
app.add_command(click.Group("hw", _hw, help="List, show, measure or calibrate devices."))


def run(arguments: Sequence[str]) -> int:
    """The exit status: 1 for a failed check or bad input, 2 for a misuse of options."""
    try:
        with tracking():
            app(list(arguments), prog_name="roofline")
    except RooflineError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
    except OSError as error:
        if error.errno != errno.ENOSPC:  # under the help text, or a temporary file
            raise
        print(f"Error: {error.strerror}.", file=sys.stderr)
        return 1
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _plain_character(error: Any) -> tuple[str, int]:
    """For a terminal that lacks a character. "40 ?s" would lose its unit."""
    return "u" if error.object[error.start] == "µ" else "?", error.start + 1


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting NumPy's threads takes longer than a small analysis
    gc.set_threshold(200_000)  # a graph is many small objects that all stay alive
    codecs.register_error("plain", _plain_character)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="plain")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # it was reported, and Python would report it again on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = status or 1
    gc.freeze()  # or Python walks them all once more on the way out
    sys.exit(status)
