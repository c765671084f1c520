"""Times a whole process."""

import os
import subprocess
import tempfile
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float  # of the processor, which other programs disturb less than the clock
    mib: float
    output: str


def run_process(command):
    """The peak memory is by GNU time, as a child of this Python would report our own."""
    # As an installed package runs, from bytecode. Idle BLAS threads would add their spinning to the time.
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.NamedTemporaryFile("r") as memory:
        timed = ["time", "-f", "%M", "-o", memory.name, *map(str, command)]
        with subprocess.Popen(timed, stdout=subprocess.PIPE, text=True, env=settings) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, timed)
        return Usage(usage.ru_utime + usage.ru_stime, int(memory.read()) / 1024, output)
