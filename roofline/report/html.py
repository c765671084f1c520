"""Reports as one HTML file each, which works offline and makes no request."""

import base64
import functools
import gzip
import html
import re
from dataclasses import dataclass
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup, escape

from roofline import units
from roofline.report.causes import CAUSES, GAP_CAUSES, shares_by_cause
from roofline.report.chart import PALETTE
from roofline.report.document import Document
from roofline.report.explorer import label_of, runs_of, shown_runs
from roofline.report.hardware import source_label
from roofline.report.text import NUMBER_AND_UNIT
from roofline.result.analysis import Result, Run
from roofline.terms import Kind, Precision

_PLAIN_BYTES = 1_000_000  # more data than this is compressed, and is then drawn a moment after the page loads
_UNBROKEN = re.compile(rf"{NUMBER_AND_UNIT.pattern}|(?<![\w-])--[a-z][\w-]{{1,24}}")
_LEADING = 3  # the findings that are in plain view


@dataclass(frozen=True)
class _Card:
    run: Run
    title: str
    reach: str  # how many layers have its precision, where that is a mix
    as_is: bool  # it is the graph in its own types too
    recommended: bool
    speedup: str  # over FP16
    shares: dict[str, float]  # by cause


def render(result: Result) -> str:
    runs = runs_of(result)
    leading = result.advice.leading()[:_LEADING]
    cards = [_card(result, run) for run in runs]
    causes = {cause for card in cards for cause in card.shares}
    return _page(
        "result.html",
        result=result,
        cards=cards,
        opaque=any(run.profiled_ms and not run.traced_ms and run.regions() for run in runs),
        leading=leading,
        others=[finding for finding in result.advice.findings if finding not in leading],
        causes={name: cause for name, cause in CAUSES.items() if name in causes},
        notes=list(dict.fromkeys([*result.model.notes, *(note for run in result.runs for note in run.notes)])),
        data={
            "runs": shown_runs(result),
            "first": _first_shown(result),
            "bandwidth_gbs": result.hardware.bandwidth_gbs,
            "actions": [finding.action for finding in result.advice.findings],
            "causes": CAUSES,
            "gap_causes": GAP_CAUSES,
        },
    )


def render_document(document: Document) -> str:
    return _page("document.html", document=document, data={"charts": document.charts, "palette": PALETTE})


def render_inline(result: Result) -> str:
    """For Jupyter. A frame keeps the report's styles and scripts apart from the notebook's."""
    page = html.escape(render(result))
    style = "width:100%;height:900px;border:0"
    return f'<iframe title="roofline report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _page(template: str, *, data: dict[str, Any], **values: Any) -> str:
    encoded = msgspec.json.encode(data)
    if len(encoded) > _PLAIN_BYTES:
        encoded = _compressed(encoded)
    # Inside a script element, only "<" can end the data early.
    return _environment().get_template(template).render(data=Markup(encoded.decode().replace("<", "\\u003c")), **values)


def _compressed(encoded: bytes) -> bytes:
    """Digits that are never shown would be much of it, as they do not compress."""
    rounded = msgspec.json.Decoder(float_hook=lambda text: float(f"{float(text):.6g}")).decode(encoded)
    packed = gzip.compress(msgspec.json.encode(rounded), 6, mtime=0)
    return msgspec.json.encode({"gzip": base64.b64encode(packed).decode()})


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("roofline.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    numbers = (units.counted, units.dims, units.duration, units.duration_as, units.figure, units.scaled)
    filters = (*numbers, units.rough_duration, units.rough_range, source_label)
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters |= {"percent": "{:.0%}".format, "prose": _prose, "breakable": _breakable}
    return environment


def _prose(text: str) -> Markup:
    """Escaped, with a command in backticks set as code, and no break inside an option or before a unit."""
    coded = re.sub(r"`([a-z][^`]*)`", r"<code>\1</code>", str(escape(text)))
    return Markup(_UNBROKEN.sub(r'<span class="unit">\g<0></span>', coded))


def _breakable(text: str) -> Markup:
    """Escaped. A long name may break after each of its slashes."""
    return Markup("/<wbr>").join(text.split("/")) if len(text) > 30 else escape(text)


def _first_shown(result: Result) -> int:
    ranks = [(not run.measured, run.precision != Precision.FP16) for run in result.distinct_runs()]
    return ranks.index(min(ranks))


def _card(result: Result, run: Run) -> _Card:
    title = label_of(run, result) if run.precision_known else "Precision not known"
    reach = ""
    if run.precision in (Precision.INT8, Precision.FP8):
        kernels: list[str] = [layer.precision for layer in run.kernels() if layer.kind == Kind.KERNEL]
        reach = f"{kernels.count(run.precision):,} of {len(kernels):,} layers are in {run.precision.upper()}."
    plan = result.advice.plan
    as_is = run is result.as_is_twin()
    advised = result.advice.precision == run.precision or (as_is and result.advice.precision == Precision.AS_IS)
    recommended = run is plan if plan else advised and bool(run.layers)
    return _Card(run, title, reach, as_is, recommended, _speedup(result, run), shares_by_cause(run.kernels()))


def _speedup(result: Result, run: Run) -> str:
    base = next((other for other in runs_of(result) if other.precision == Precision.FP16), None)
    if base is None or base is run or not run.ms or not run.precision_known:
        return ""
    measured = run.measured and base.measured
    if not result.model.complete and not measured:
        return ""
    forecast = "'s forecast" if run.measured and not measured else ""
    return f"{units.speedup(base.ms / run.ms, measured=measured)} as fast as FP16{forecast}"
