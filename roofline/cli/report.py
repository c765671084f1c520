from pathlib import Path
from typing import Annotated

from roofline.cli import options as o
from roofline.cli.console import show


def report(
    result: Annotated[Path, o.argument("RESULT.json")],
    top: o.Top = 3,
    json: o.Json = None,
    csv: o.Csv = None,
    html: o.Html = None,
    plot: o.Plot = None,
) -> None:
    """Render a result that --json saved, without the model."""
    from roofline.result.studies import load_any

    show(load_any(result), top, json=json, csv=csv, html=html, plot=plot)
