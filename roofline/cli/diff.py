from pathlib import Path
from typing import Annotated

import roofline
from roofline.cli import options as o
from roofline.cli.console import show
from roofline.errors import RooflineError


def diff(
    before: Annotated[Path, o.argument("A.json")],
    after: Annotated[Path, o.argument("B.json")],
    precision: Annotated[
        list[str] | None, o.option("--precision", metavar="P[,P]", help="The run of both, or of each.")
    ] = None,
    fail_above: Annotated[
        str | None, o.option("--fail-above", metavar="5%", help="Exit 1 if B is this much slower, or not comparable.")
    ] = None,
    markdown: Annotated[
        Path | None, o.report_option("--markdown", metavar="FILE|-", help="Write it for a pull request.")
    ] = None,
    top: o.Top = 10,
    json: o.Json = None,
    html: o.Html = None,
) -> None:
    """Compare two saved results, layer by layer."""
    limit = None if fail_above is None else o.share(fail_above, "--fail-above")
    result = roofline.diff(before, after, precision=",".join(precision or ()) or None)
    show(result, top, json=json, html=html, markdown=markdown)
    if limit is None:
        return
    if not result.comparable:
        raise RooflineError(f"{before} and {after} are not comparable: {'; '.join(result.differences)}.")
    worst = max(run.change for run in result.runs if run.gated)
    if worst > limit:
        raise RooflineError(f"{after} is {worst:.1%} slower than {before}, above the limit of {limit:.1%}.")
