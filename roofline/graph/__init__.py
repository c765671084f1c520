"""ONNX file -> `Model` (no weights) -> `Graph` (every tensor's shape)."""

from roofline.graph import microsoft_shapes, sequence_shapes  # noqa: F401 (they register their rules)
