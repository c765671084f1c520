"""Progress that also reaches a log file."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from roofline.cli.console import status
from roofline.report.text import printable

_EVERY_S = 10
_WITHIN_A_STAGE = re.compile(r"\(.*|(?<!\d),.*|\d+ of \d+|\d+/\d+|sample \d+")  # counts and remarks


@contextlib.contextmanager
def logged_status() -> Iterator[Callable[[str], None]]:
    """Where standard error is no terminal, a plain line for each stage, and one every ten seconds within it."""
    if sys.stderr.isatty():
        with status() as update:
            yield update
        return
    started = logged = time.monotonic()
    last_stage = ""

    def log(message: str) -> None:
        nonlocal logged, last_stage
        stage, now = _WITHIN_A_STAGE.sub("", message).strip(), time.monotonic()
        if stage != last_stage or now - logged >= _EVERY_S:
            print(f"[{now - started:4.0f} s] {printable(message)}", file=sys.stderr, flush=True)
            last_stage, logged = stage, now

    yield log
