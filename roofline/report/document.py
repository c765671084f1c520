"""A report made of sentences, tables and charts. It is built once, and shown in a terminal, as Markdown or as HTML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from roofline.report.chart import LineChart
from roofline.report.text import printable, shortened, wrapped


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # a heading that starts with ">" is over numbers, which align right
    rows: Sequence[Sequence[str]]
    ranked: bool = False  # the first rows matter most, so a short report may drop the rest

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


def to_terminal(document: Document, width: int, top: int) -> Text:
    lines = wrapped(document.title, width, "bold")
    lines += [line for sentence in document.verdict for line in wrapped(sentence, width, "", "  ", "• ")]
    for table in (table for table in document.tables if table.rows):
        rows, more = table.head(top)
        grid = [
            [name.removeprefix(">") for name in table.columns],
            *([printable(cell) for cell in row] for row in rows),
        ]
        widths = [max(map(cell_len, column)) for column in zip(*grid)]
        while sum(widths) + 2 * (len(widths) - 1) > width:
            widths[widths.index(max(widths))] -= 1
        lines += [Text(), *wrapped(table.title, width, "bold")]
        for row in grid:
            cells = [
                shortened(cell, size).rjust(size)
                if name.startswith(">")
                else set_cell_size(shortened(cell, size), size)
                for cell, size, name in zip(row, widths, table.columns)
            ]
            lines.append(Text("  ".join(cells).rstrip(), "dim" if row is grid[0] else ""))
        lines += wrapped(more, width, "dim")
    if document.notes:
        lines += [Text(), *(line for note in document.notes for line in wrapped(note, width, "dim", "  ", ""))]
    if document.command:
        lines += [Text(), Text(printable(document.command))]  # on one line, to be copied
    return Text("\n").join(lines)


def to_markdown(document: Document, top: int = 15) -> str:
    blocks = [f"### {_escaped(document.title)}", " ".join(map(_escaped, document.verdict))]
    for table in (table for table in document.tables if table.rows):
        rows, more = table.head(top)
        grid = [
            [name.removeprefix(">") for name in table.columns],
            ["---:" if name.startswith(">") else "---" for name in table.columns],
            *([_escaped(cell) for cell in row] for row in rows),
        ]
        blocks += [f"**{_escaped(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in grid), more]
    return "\n\n".join(filter(None, [*blocks, *map(_escaped, document.notes)])) + "\n"


def _escaped(text: str) -> str:
    """Besides markup, a pull request would turn @name into a mention and an address into a link."""
    plain = re.sub(r"[\\`*_\[\]<>|~$&!#]", r"\\\g<0>", printable(text))
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>\u200b", plain)
