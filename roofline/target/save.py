"""A device as a hardware file."""

from typing import Any

import msgspec

from roofline.target.hardware import Hardware


def to_toml(hardware: Hardware, *, constants: bool) -> bytes:
    """Without the forecast's `constants`, the file follows those of its architecture."""
    table = msgspec.to_builtins(hardware)
    return msgspec.toml.encode(_present(table if constants else table | {"forecast": None, "releases": None}))


def _present(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _present(item) for key, item in value.items() if item not in (None, "")}
