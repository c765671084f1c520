"""Shows a finished result, and progress on the way to it."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from roofline.files import write_standard_output
from roofline.report.text import printable

if TYPE_CHECKING:
    from roofline.report.documents import Reportable
    from roofline.result.analysis import Result


def show(result: "Reportable", top: int = 3, **files: Path | None) -> None:
    from roofline.report.output import for_terminal, write_report

    write_report(result, **files)
    if all(str(path) != "-" for path in files.values()):
        page = for_terminal(result, max(min(shutil.get_terminal_size().columns, 110), 70), top) + "\n"
        coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        write_standard_output(page if coloured else click.unstyle(page))


def show_command(result: "Result", **files: Path | None) -> None:
    """Standard output holds the line alone, so that a shell can take it."""
    from roofline.report.output import write_report

    write_report(result, **files)
    for note in result.model.notes:
        print(printable(note), file=sys.stderr)
    if all(str(path) != "-" for path in files.values()):
        write_standard_output(printable(result.advice.trtexec) + "\n")
    print(f"Then, for --trace trace_cuda_gpu_trace.csv:\n  {printable(result.advice.nsys)}", file=sys.stderr)
    print(f"And for --counters ncu.csv:\n  {printable(result.advice.ncu)}", file=sys.stderr)


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """One line on standard error that says what is going on, and for how long."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None)

        def update(message: str) -> None:
            steps = re.search(r"(\d+) of (\d+)$", message)
            done, total = map(int, steps.groups()) if steps else (0, 1)
            progress.update(task, description=printable(message), completed=done, total=total + 1)

        yield update
