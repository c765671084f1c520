"""Writes the manual's sample outputs again: python -m docs.refresh

A block fenced as `text output` holds what the `sh` block right before it prints, and `text output 2` the first two
paragraphs of that. A page's blocks run in order, in an empty folder that has the checkout's examples.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BODY = r"(?:(?!```).*\n)*"
SAMPLE = re.compile(rf"```sh\n(?P<script>{_BODY})```\n\n```text output ?(?P<kept>\d*)\n(?P<output>{_BODY})```")
# The commands use this checkout and this Python, in which all is installed already.
_PRELUDE = 'python() { "$PYTHON" "$@"; }; roofline() { python -m roofline "$@"; }; pip() { :; }\n'


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("examples", "tests"):
            Path(folder, name).symlink_to(ROOT / name)
        yield Path(folder)


def run_script(script: str, folder: Path) -> str:
    """What a terminal of 100 columns shows."""
    settings = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "COLUMNS": "100", "NO_COLOR": "1"}
    done = subprocess.run(
        ["bash", "-ec", _PRELUDE + script],
        cwd=folder,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if done.returncode:
        raise RuntimeError(f"These commands failed:\n{script}\n{done.stdout}")
    return done.stdout


def refreshed(page: str) -> str:
    with scratch_folder() as folder:

        def with_output(sample: re.Match[str]) -> str:
            output = run_script(sample["script"], folder)
            if sample["kept"]:
                output = "\n\n".join(output.split("\n\n")[: int(sample["kept"])]) + "\n...\n"
            return f"{page[sample.start() : sample.start('output')]}{output}```"

        return SAMPLE.sub(with_output, page)


if __name__ == "__main__":
    for path in PAGES:
        old = path.read_text(encoding="utf-8")
        if (new := refreshed(old)) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Wrote {path.relative_to(ROOT)}")
