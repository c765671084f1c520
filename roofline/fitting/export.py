"""Writes the suite for a machine with no Python: its graphs, and a shell script that needs only trtexec."""

from pathlib import Path

from roofline.files import PathLike, make_folder, write_file
from roofline.fitting.calibration import FEWEST_GRAPHS
from roofline.fitting.folder import FORMAT, MODEL, Manifest, is_timed, start_folder
from roofline.fitting.suite import MINUTES, Case, calibration_cases, optimization_level, seconds_of
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.rewrite.convert import rewrite
from roofline.rewrite.load import open_model
from roofline.rewrite.save import save_model
from roofline.target.hardware import HardwareSource
from roofline.target.target import Target, load_target
from roofline.target.tensorrt import DEFAULT_RELEASE, ReleaseSource
from roofline.trt.command import trtexec_line
from roofline.variants import Variants
from roofline.work.count import count

SCRIPT = "run.sh"
_HEAD = """\
#!/bin/sh
# Times roofline's suite. It needs only {program}. After an interruption, run it again.
# `sh run.sh 1200` takes 1200 seconds in all, in place of {seconds}.
cd "$(dirname "$0")" || exit 1
PATH=$PATH:/usr/src/tensorrt/bin
command -v {program} > /dev/null || {{ echo "{program} is not on the PATH." >&2; exit 1; }}
trap 'exit 130' INT TERM
seconds=${{1:-{seconds}}}
case $seconds in *[!0-9]*) echo "Give a whole number of seconds, not $seconds." >&2; exit 1 ;; esac
timed=0

is_timed() {{
  [ -e "$1/seconds" ] && [ -e "$1/profile.json" ]
}}

time_graph() {{
  is_timed "$1" && return
  spent=$(cat ./*/seconds 2> /dev/null | awk '{{ sum += $1 }} END {{ print sum + 0 }}')
  [ "$spent" -ge "$seconds" ] && [ "$timed" -ge {fewest} ] && return
  echo "$1, after $spent of $seconds seconds"
  started=$(date +%s)
  rm -f "$1/seconds"
  if ! (cd "$1" && eval "$2"); then
    echo "It failed: see $1/trtexec.log. The next run tries it again." >&2
    rm -f "$1/profile.json"
  fi
  rm -f "$1/model.engine"
  echo $(($(date +%s) - started)) > "$1/seconds"
  is_timed "$1" && timed=$((timed + 1))
}}

for graph in ./*/; do
  is_timed "$graph" && timed=$((timed + 1))
done

"""
_TAIL = f"""
[ "$timed" -ge {FEWEST_GRAPHS} ] || {{ echo "Graphs timed: $timed. A fit needs {FEWEST_GRAPHS}." >&2; exit 1; }}
echo "Done. Copy this folder back, and give it to: roofline hw calibrate --from"
"""


def export_suite(
    folder: PathLike, hw: HardwareSource, tensorrt: ReleaseSource = DEFAULT_RELEASE, *, minutes: float = MINUTES
) -> Path:
    """Gives the script's path."""
    folder, target, seconds = Path(folder), load_target(hw, tensorrt), seconds_of(minutes)
    release, cases = target.tensorrt, calibration_cases(target)
    graphs = {case.name: case.precision for case in cases}
    start_folder(folder, Manifest(FORMAT, target.hardware.name, release.name, graphs), target.hardware)
    lines = [f"time_graph {case.name} '{_write(case, target, folder / case.name)}'\n" for case in cases]
    program = "tensorrt_rtx" if release.rtx else "trtexec"
    head = _HEAD.format(program=program, seconds=round(seconds), fewest=FEWEST_GRAPHS)
    write_file(folder / SCRIPT, "".join([head, *lines, _TAIL]))
    return folder / SCRIPT


def _write(case: Case, target: Target, folder: Path) -> str:
    """Gives the line that times it."""
    release = target.tensorrt
    if not (is_timed(folder) and (folder / MODEL).exists()):  # timings must keep the graph that they are of
        proto, pin = case.graph()
        variants = Variants(count(resolve(read_model(proto), Sizes())), pin)
        variant = variants.get(case.precision, target)
        source = open_model(proto, variants.flow.workload.graph, allow_random=True)
        make_folder(folder)
        save_model(rewrite(source, release, variant.engine.floats or target.floats, variant.placement), folder / MODEL)
    model = read_model(folder / MODEL)
    options = ["--duration=1"]
    if (level := optimization_level(release)) is not None:
        options.append(f"--builderOptimizationLevel={level}")
    return trtexec_line(MODEL, model, resolve(model, Sizes()), release, options=options).line
