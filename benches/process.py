"""Times a whole process."""

import subprocess
import tempfile
import time


def run_process(command):
    """Its seconds and peak MiB, by GNU time: a child of this Python would report our own peak."""
    with tempfile.NamedTemporaryFile("r") as memory:
        started = time.perf_counter()
        subprocess.run(
            ["time", "-f", "%M", "-o", memory.name, *map(str, command)], check=True, stdout=subprocess.DEVNULL
        )
        return time.perf_counter() - started, int(memory.read()) / 1024
