"""A report made of sentences, tables and charts. It is built once, and shown in a terminal, as Markdown or as HTML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from roofline.report.chart import LineChart
from roofline.report.text import printable, shortened, styled, wrapped
from roofline.terms import Term


class Mark(Term):
    """What a row stands out for."""

    CHOSEN = "chosen"
    WORSE = "worse"
    BETTER = "better"


_STYLES = {Mark.CHOSEN: "bold", Mark.WORSE: "#D70000", Mark.BETTER: "#00AF00", None: ""}
_POINTER = " <"  # after a chosen row


class Span(NamedTuple):
    """A row's bar. Its places run from 0 to 1 across the column."""

    start: float
    end: float
    point: float | None = None


@dataclass(frozen=True)
class Bars:
    """A last column that draws what the others say in numbers. Only a page shows it."""

    title: str
    spans: Sequence[Span | None]  # by row
    line: float  # the place of what the rows are held against


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # a heading that starts with ">" is over numbers, which align right
    rows: Sequence[Sequence[str]]
    ranked: bool = False  # the first rows matter most, so a short report may drop the rest
    marks: Mapping[int, Mark] = field(default_factory=dict)  # by row
    chosen_as: str = "best"  # what a chosen row is called
    meanings: Mapping[str, str] = field(default_factory=dict)  # by column
    legend: str = ""  # what else there is to know
    bars: Bars | None = None

    @property
    def explanation(self) -> str:
        return " ".join([*(f"{column}: {meaning}." for column, meaning in self.meanings.items()), self.legend]).strip()

    def head(self, top: int) -> "tuple[Sequence[Sequence[str]], str]":
        hidden = len(self.rows) - top if self.ranked else 0
        return (self.rows[:top], f"and {hidden:,} more") if hidden > 0 else (self.rows, "")


@dataclass(frozen=True)
class Document:
    title: str
    verdict: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[LineChart] = ()
    notes: Sequence[str] = ()
    command: str = ""
    facts: Sequence[str] = ()  # under the title: what was asked


def to_terminal(document: Document, width: int, top: int) -> str:
    lines = wrapped(document.title, width, "bold")
    lines += [line for fact in document.facts for line in wrapped(fact, width, "dim")]
    lines += [line for sentence in document.verdict for line in wrapped(sentence, width, "", "  ", "• ")]
    for table in (table for table in document.tables if table.rows):
        lines += ["", *_table_lines(table, width, top)]
    if document.notes:
        lines += ["", *(line for note in document.notes for line in wrapped(note, width, "dim", "  ", ""))]
    if document.command:
        lines += ["", printable(document.command)]  # on one line, to be copied
    return "\n".join(lines)


def _table_lines(table: Table, width: int, top: int) -> list[str]:
    rows, more = table.head(top)
    grid = [[name.removeprefix(">") for name in table.columns], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*grid)]
    room = width - len(_POINTER) if Mark.CHOSEN in table.marks.values() else width
    while sum(widths) + 2 * (len(widths) - 1) > room:
        widths[widths.index(max(widths))] -= 1

    def aligned(row: Sequence[str]) -> str:
        cells = [shortened(cell, size) for cell, size in zip(row, widths)]
        return "  ".join(
            cell.rjust(size) if name.startswith(">") else set_cell_size(cell, size)
            for cell, size, name in zip(cells, widths, table.columns)
        ).rstrip()

    lines = [*wrapped(table.title, width, "bold"), styled(aligned(grid[0]), "dim")]
    for index, row in enumerate(grid[1:]):
        mark = table.marks.get(index)
        lines.append(styled(aligned(row) + (_POINTER if mark == Mark.CHOSEN else ""), _STYLES[mark]))
    return [*lines, *wrapped(more, width, "dim"), *wrapped(table.explanation, width, "dim")]


def to_markdown(document: Document, top: int = 15) -> str:
    blocks = [f"### {_escaped(document.title)}", *map(_escaped, document.facts)]
    blocks.append(" ".join(map(_escaped, document.verdict)))
    for table in (table for table in document.tables if table.rows):
        rows, more = table.head(top)
        grid = [
            [name.removeprefix(">") for name in table.columns],
            ["---:" if name.startswith(">") else "---" for name in table.columns],
            *([_escaped(cell) for cell in row] for row in rows),
        ]
        blocks += [f"**{_escaped(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in grid), more]
        blocks.append(_escaped(table.explanation))
    return "\n\n".join(filter(None, [*blocks, *map(_escaped, document.notes)])) + "\n"


def _escaped(text: str) -> str:
    """Besides markup, a pull request would turn @name into a mention and an address into a link."""
    plain = re.sub(r"[\\`*_\[\]<>|~$&!#]", r"\\\g<0>", printable(text))
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>\u200b", plain)
