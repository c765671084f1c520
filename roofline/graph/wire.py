"""Copies a serialized ONNX model without its large tensors' data, which it seeks past.

A memory map would do, but the kernel maps in megabytes around each header that is read.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from onnx import TensorProto

KEEP_BYTES = 16_384  # a smaller message is copied whole; shape constants are far smaller

# From onnx.proto: the fields, by number, through which a message can hold a tensor.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
# The same, as far as the main graph's own weights.
_MAIN_GRAPH = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
    "tensor": {},
}
_TENSOR_DATA = frozenset({4, 5, 6, 7, 9, 10, 11})
_RAW_DATA = 9
_LONGEST_VARINT = 10  # bytes
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


# Gets a field of a tensor's data: its number, and where its bytes start and end. Gives what takes its place, or None.
_Substitute = Callable[[int, int, int], bytes | None]


def strip_weights(file: BinaryIO) -> bytes:
    """Raises ValueError if the bytes are not a protobuf message, and EOFError if they end early."""
    return _Copier(file, _CHILDREN, lambda number, start, end: b"").copy(0, file.seek(0, os.SEEK_END), "model", 0)


def link_weights(file: BinaryIO) -> bytes:
    """With the main graph's large weights as external data of no `location`, whose offsets are in this file."""

    def link(number: int, start: int, end: int) -> bytes | None:
        if number != _RAW_DATA:
            return None
        entries = {"location": "", "offset": str(start), "length": str(end - start)}
        tensor = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=value)
        return tensor.SerializeToString()

    return _Copier(file, _MAIN_GRAPH, link).copy(0, file.seek(0, os.SEEK_END), "model", 0)


def field_head(number: int, length: int) -> bytes:
    """What stands before the bytes of a length-delimited field."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


@dataclass(frozen=True)
class _Copier:
    file: BinaryIO
    children: Mapping[str, Mapping[int, str]]
    substitute: _Substitute

    def copy(self, position: int, end: int, message: str, depth: int) -> bytes:
        if depth > 100:  # protobuf's own limit
            raise ValueError("messages nest too deeply")
        file, children = self.file, self.children[message]
        pieces = []
        copied = position  # everything before this is in `pieces`, or dropped
        while position < end:
            start = position
            head = _read(file, start, min(start + 2 * _LONGEST_VARINT, end))
            tag, tag_end = _read_varint(head, 0)
            body = start + tag_end
            number, wire_type = tag >> 3, tag & 7
            if not number or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
                raise ValueError("not a protobuf field")
            if wire_type == _DELIMITED:
                length, length_end = _read_varint(head, tag_end)
                body = start + length_end
                position = body + length
            elif wire_type == _VARINT:
                position = start + _read_varint(head, tag_end)[1]
            else:
                position = body + (8 if wire_type == _FIXED64 else 4)
            if position > end:
                raise EOFError
            is_data = message == "tensor" and number in _TENSOR_DATA
            if is_data and (replacement := self.substitute(number, body, position)) is not None:
                if start > copied:
                    pieces.append(_read(file, copied, start))
                if replacement:
                    pieces.append(replacement)
                copied = position
            elif position - body > KEEP_BYTES and number in children:
                child = self.copy(body, position, children[number], depth + 1)
                pieces += [_read(file, copied, start), field_head(number, len(child)), child]
                copied = position
        return b"".join([*pieces, _read(file, copied, end)])


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """The value, and the position after it."""
    if start < len(data) and data[start] < 0x80:  # most are one byte
        return data[start], start + 1
    value, digits = 0, data[start : start + _LONGEST_VARINT]
    for index, byte in enumerate(digits):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a varint is too long") if len(digits) == _LONGEST_VARINT else EOFError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
