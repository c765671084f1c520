"""Users' names, made safe and short for a terminal."""

import re
import textwrap

from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """An escape sequence in a node's name must not reach the terminal."""
    return _CONTROL.sub("?", text)


def shortened(text: str, width: int) -> str:
    """Keeps the end, where a layer's name differs from its neighbours'."""
    return text if len(text) <= width else f"…{text[1 - width :]}"


def wrapped(text: str, width: int, style: str = "", indent: str = "", first: str | None = None) -> list[Text]:
    wrapper = textwrap.TextWrapper(width, indent if first is None else first, indent, break_on_hyphens=False)
    return [Text(line, style) for line in wrapper.wrap(printable(text))]
