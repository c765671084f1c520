"""Copies a serialized ONNX model without its large tensors' data, which it never touches."""

import mmap

Buffer = bytes | mmap.mmap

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
_TENSOR_DATA = frozenset({4, 5, 6, 7, 9, 10, 11})
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def strip_weights(buffer: Buffer) -> bytes:
    """Raises ValueError if the bytes are not a protobuf message, and EOFError if they end early."""
    return _strip(buffer, 0, len(buffer), "model", depth=0)


def _strip(buffer: Buffer, position: int, end: int, message: str, depth: int) -> bytes:
    if depth > 100:  # protobuf's own limit
        raise ValueError("messages nest too deeply")
    children = _CHILDREN[message]
    pieces = []
    copied = position  # everything before this is in `pieces`, or dropped
    while position < end:
        start = position
        tag, body = _read_varint(buffer, position, end)
        number, wire_type = tag >> 3, tag & 7
        if not number or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise ValueError("not a protobuf field")
        if wire_type == _DELIMITED:
            length, body = _read_varint(buffer, body, end)
            position = body + length
        elif wire_type == _VARINT:
            position = _read_varint(buffer, body, end)[1]
        else:
            position = body + (8 if wire_type == _FIXED64 else 4)
        if position > end:
            raise EOFError
        if message == "tensor" and number in _TENSOR_DATA:
            if start > copied:
                pieces.append(buffer[copied:start])
            copied = position
        elif position - body > KEEP_BYTES and number in children:
            child = _strip(buffer, body, position, children[number], depth + 1)
            pieces += [buffer[copied:start], _varint(tag), _varint(len(child)), child]
            copied = position
    return b"".join([*pieces, buffer[copied:end]])


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift > 63:
            raise ValueError("a varint is too long")
    raise EOFError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
