"""Users' names, made safe and short for a terminal, and its styles."""

import re
import textwrap

import click

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
NUMBER_AND_UNIT = re.compile(r"\b\d[\d.,]* (?:[µm]?s|[kMGT]?B)\b")
_NO_BREAK = "\0"  # `printable` leaves none


def printable(text: str) -> str:
    """An escape sequence in a node's name must not reach the terminal."""
    return _CONTROL.sub("?", text)


def shortened(text: str, width: int) -> str:
    """Keeps the end, where a layer's name differs from its neighbours'."""
    return text if len(text) <= width else f"…{text[1 - width :]}"


def styled(text: str, style: str) -> str:
    """With the escape codes for "bold", "dim" or a colour such as "#0072B2". `click.unstyle` takes them out."""
    if style.startswith("#"):  # the nearest of the 6 x 6 x 6 colours that every terminal has
        red, green, blue = (max(round((level - 55) / 40), 0) for level in bytes.fromhex(style[1:]))
        return click.style(text, fg=16 + 36 * red + 6 * green + blue)
    return click.style(text, bold=style == "bold" or None, dim=style == "dim" or None) if style else text


def wrapped(text: str, width: int, style: str = "", indent: str = "", first: str | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(width, indent if first is None else first, indent, break_on_hyphens=False)
    glued = NUMBER_AND_UNIT.sub(lambda match: match[0].replace(" ", _NO_BREAK), printable(text))
    return [styled(line.replace(_NO_BREAK, " "), style) for line in wrapper.wrap(glued)]
