"""The options that several commands share, and their text turned into values."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click

from roofline.cli.command import argument as argument
from roofline.cli.command import option as option
from roofline.errors import RooflineError
from roofline.files import will_write

if TYPE_CHECKING:
    from roofline.graph.ranges import ShapeRange


def report_option(name: str, *, help: str, metavar: str = "FILE") -> Any:
    """A file to write the result to. It is announced as it is parsed, so that a slip in its name costs no work."""
    return option(name, help=help, metavar=metavar, callback=_announce)


def _announce(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if str(path) != "-":
        will_write(path)
    elif context.meta.get("standard output is taken"):
        raise RooflineError("Only one output can go to standard output.")
    else:
        context.meta["standard output is taken"] = True
    return path


ModelPath = Annotated[Path, argument("MODEL.onnx")]
Hw = Annotated[str, option("--hw", metavar="NAME|FILE", help="A device from `roofline hw list`, or a TOML file.")]
Precision = Annotated[list[str] | None, option("--precision", help="Any of fp32,fp16,bf16,int8,fp8,int4,as-is.")]
Batch = Annotated[int | None, option("--batch", help="The batch size.")]
Shape = Annotated[list[str] | None, option("--shape", "--shapes", metavar="NAME:1x3x224x224", help="A tensor's shape.")]
Dim = Annotated[list[str] | None, option("--dim", metavar="NAME=N", help="The size of a named dimension.")]
Value = Annotated[list[str] | None, option("--value", metavar="NAME:2x3", help="A shape tensor's values.")]
Pin = Annotated[list[str] | None, option("--pin", metavar="PATTERN=fp16", help="Hold nodes at int8, fp16 or fp32.")]
MinShape = Annotated[list[str] | None, option("--min-shape", "--minShapes", help="A profile's smallest shapes.")]
OptShape = Annotated[list[str] | None, option("--opt-shape", "--optShapes", help="A profile's usual shapes.")]
MaxShape = Annotated[list[str] | None, option("--max-shape", "--maxShapes", help="A profile's largest shapes.")]
Json = Annotated[Path | None, report_option("--json", metavar="FILE|-", help="Write the result as JSON.")]
Csv = Annotated[Path | None, report_option("--csv", metavar="FILE|-", help="Write the layers as CSV.")]
Html = Annotated[Path | None, report_option("--html", help="Write a report that works offline.")]
Plot = Annotated[Path | None, report_option("--plot", help="Draw the chart: PNG, SVG or PDF.")]
Top = Annotated[int, option("--top", type=click.IntRange(min=1), help="How many layers and findings to show.")]
TensorRT = Annotated[str, option("--tensorrt", help="The target's TensorRT: 8, 8.6, 10, 10.3, 11 or rtx.")]
Io = Annotated[
    str | None, option("--io", metavar="fp32|fp16", help="The type of the model's float inputs and outputs.")
]
OptimizationLevel = Annotated[
    int | None,
    option("--optimization-level", metavar="0..5", help="TensorRT's: lower builds faster. Its default is 3."),
]

_SIZES = r"\d+(?:\s*[xX×,]\s*\d+)*|scalar"
# A name may hold colons and commas, as TensorFlow's "input:0" does, so an entry ends only where sizes do.
_ENTRY = re.compile(rf"""\s*(?:'([^']+)'|"([^"]+)"|(.+?))\s*[:=]\s*\[?({_SIZES})\]?\s*(?:,|$)""")


def shape_entries(texts: Sequence[str] | None, flag: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    for text in texts or ():
        position = 0
        while position < len(text) or not text:
            if not (match := _ENTRY.match(text, position)):
                raise RooflineError(f"{flag} {text}: write NAME:SIZES, such as input:1x3x224x224.")
            yield match[1] or match[2] or match[3], tuple(map(int, re.findall(r"\d+", match[4])))
            position = match.end()


def shapes(texts: Sequence[str] | None, flag: str = "--shape") -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for name, shape in shape_entries(texts, flag):
        if found.setdefault(name, shape) != shape:
            raise RooflineError(f"{flag} gives {name!r} twice, differently.")
    return found


def values(texts: Sequence[str] | None) -> dict[str, tuple[float, ...]]:
    found = {}
    for text in texts or ():
        name, listed = re.fullmatch(r"(?:(.*)[:=])?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
        if not name:
            raise RooflineError(f"--value {text}: write NAME:VALUES, such as size:224x224.")
        words = re.split("[x,]", listed.lower().replace("true", "1").replace("false", "0"))
        found[name] = tuple(number(word, "--value") for word in words)
    return found


def integers(text: str, flag: str) -> list[int]:
    if not re.fullmatch(r"\s*\d+(\s*,\s*\d+)*\s*", text):
        raise RooflineError(f"{flag} takes whole numbers, not {text!r}.")
    return [int(word) for word in text.split(",")]


def dim_lists(texts: Sequence[str] | None) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for text in texts or ():
        for entry in re.split(r"(?<=\d),(?=\s*[^\d\s])", text):  # at a comma that a name follows
            name, equals, sizes = entry.rpartition("=")
            if not equals:
                raise RooflineError(f"--dim {entry}: write NAME=SIZE, such as seq=128.")
            found.setdefault(name.strip(), []).extend(integers(sizes, "--dim"))
    return found


def pins(shape: Sequence[str] | None, dim: Sequence[str] | None, value: Sequence[str] | None) -> dict[str, Any]:
    """As keyword arguments."""
    dims = {}
    for name, sizes in dim_lists(dim).items():
        if len(set(sizes)) > 1:
            raise RooflineError(f"--dim {name} takes one size here. For several, use `roofline sweep`.")
        dims[name] = sizes[0]
    return {"shapes": shapes(shape), "dims": dims, "values": values(value)}


def pinned(texts: Sequence[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        pattern, equals, precision = text.rpartition("=")
        if not equals:
            raise RooflineError(f"--pin {text}: write PATTERN=PRECISION, such as '/head/*=fp16'.")
        found[pattern] = precision.lower()
    return found


def ranges(*points: Sequence[str] | None) -> list["ShapeRange"]:
    """From --min-shape, --opt-shape and --max-shape. Naming an input again starts the next profile."""
    from roofline.graph.ranges import POINTS, ShapeRange

    columns: list[list[dict[str, tuple[int, ...]]]] = []
    for point, texts in zip(POINTS, points):
        columns.append([])
        profiles = columns[-1]
        for name, shape in shape_entries(texts, f"--{point}-shape"):
            if not profiles or name in profiles[-1]:
                profiles.append({})
            profiles[-1][name] = shape
    if len(set(map(len, columns))) > 1:
        counts = ", ".join(f"--{point}-shape {len(column)}" for point, column in zip(POINTS, columns))
        raise RooflineError(f"Each profile needs all three of its shapes, but the counts are: {counts}.")
    return [ShapeRange(*profile) for profile in zip(*columns)]


def number(text: str, flag: str, units: dict[str, float] | None = None) -> float:
    """With an optional unit, such as the % of "5%"."""
    word = text.strip().lower().replace("_", "")
    unit = next((unit for unit in units or () if word.endswith(unit)), "")
    try:
        value = float(word.removesuffix(unit))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise RooflineError(f"{flag} takes a number, not {text!r}.")
    return value * (units or {}).get(unit, 1)


def share(text: str, flag: str, *, whole: bool = False) -> float:
    """As "5%" or as "0.05". A bare 1 could mean 1%, unless the `whole` is a usual value."""
    value = number(text, flag, {"%": 0.01})
    if value < 0 or ((value > 1 if whole else value >= 1) and "%" not in text):
        raise RooflineError(f"{flag} takes a share such as 5% or 0.05, not {text}.")
    return value


def milliseconds(text: str | None, flag: str) -> float | None:
    return None if text is None else number(text, flag, {"ms": 1, "us": 1e-3, "µs": 1e-3, "s": 1e3})


def seconds(text: str | None, flag: str) -> float | None:
    return None if text is None else number(text, flag, {"min": 60, "m": 60, "h": 3600, "s": 1})


def listed(texts: Sequence[str] | None) -> list[str]:
    """The values of an option that may be repeated, each of them with commas."""
    return [word for text in texts or () for word in text.split(",")]
