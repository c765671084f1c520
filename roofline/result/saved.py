"""Results as JSON files."""

import textwrap
from collections.abc import Callable, Collection
from typing import TypeVar

import msgspec

from roofline.errors import RooflineError
from roofline.files import FromFiles, PathLike, note_read, read_text, tracked, write_file

SCHEMA = 1


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


class Answer(FromFiles):
    """The base of what each command returns. Declare a subclass with `repr=False`, to keep the short form."""

    __slots__ = ()

    def headline(self) -> str:
        return " ".join(getattr(self, "verdict", ()))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {textwrap.shorten(self.headline(), 400)}>"

    @tracked
    def save(self, path: PathLike) -> None:
        """As JSON. Refuses to replace a file that this result was made from."""
        note_read(*self.files_read)
        write_file(path, to_json(self))


Saved = TypeVar("Saved")


def load_as(path: PathLike, kind: Callable[[Collection[str]], type[Saved]]) -> Saved:
    """`kind` tells the type from the file's keys."""
    if str(path).lower().endswith(".onnx"):
        raise RooflineError(f"{path} is a model, not a result. Save one with `roofline analyze --json`.")
    try:
        text = read_text(path, limit_mib=1024)
        keys = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "schema" in keys and (schema := msgspec.json.decode(keys["schema"])) != SCHEMA:
            raise RooflineError(f"{path} has schema {schema!r}; this release reads {SCHEMA}. Upgrade roofline.")
        return msgspec.json.decode(text, type=kind(keys))
    except msgspec.MsgspecError as error:
        raise RooflineError(f"{path} is not a result that --json saved, or not of this kind: {error}.") from error
