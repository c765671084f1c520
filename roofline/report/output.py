"""Sends any result to the renderers that were asked for. Each is loaded only then, to start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING

from roofline.errors import RooflineError
from roofline.files import FromFiles, PathLike, note_read, tracked, write_files, write_standard_output
from roofline.report import terminal
from roofline.result.analysis import Result
from roofline.result.saved import to_json

if TYPE_CHECKING:
    from roofline.report.documents import Reportable

_MOST_PANELS = 12
_PLOT_FORMATS = ("png", "svg", "pdf")


@tracked
def write_report(result: "Reportable", **files: PathLike | None) -> None:
    """Writes any of `json`, `csv`, `html`, `plot` and `markdown`: all of them, or none. "-" is standard output."""
    if isinstance(result, FromFiles):
        note_read(*result.files_read)
    contents = [(path, _render(result, kind, Path(path))) for kind, path in files.items() if path is not None]
    write_files((path, content) for path, content in contents if str(path) != "-")
    for path, content in contents:
        if str(path) == "-":
            write_standard_output(content)


def for_terminal(result: "Reportable", width: int, top: int) -> str:
    if isinstance(result, Result):
        return terminal.render(result, width, top)
    from roofline.report.document import to_terminal
    from roofline.report.documents import document_of

    return to_terminal(document_of(result), width, top)


def _render(result: "Reportable", kind: str, path: Path) -> bytes:
    if kind == "json":
        return to_json(result)
    from roofline.report import csv
    from roofline.report.document import to_markdown
    from roofline.report.documents import document_of
    from roofline.result.llm import Llm
    from roofline.result.studies import Sweep

    if kind == "markdown":
        return to_markdown(document_of(result)).encode()
    if kind == "html":
        from roofline.report import html

        return (
            html.render(result) if isinstance(result, Result) else html.render_document(document_of(result))
        ).encode()
    if kind == "csv" and isinstance(result, Result | Sweep):
        return csv.render([result] if isinstance(result, Result) else result.results).encode()
    if kind != "plot" or not isinstance(result, Result | Sweep | Llm):
        raise RooflineError(f"This kind of result cannot be written as {kind}.")
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in _PLOT_FORMATS:
        raise RooflineError(f"--plot {path}: the name must end in .png, .svg or .pdf.")
    from roofline.report import plot

    if isinstance(result, Result):
        return plot.render_roofline(result, file_format)
    return plot.render_lines(document_of(result).charts[:_MOST_PANELS], file_format)
