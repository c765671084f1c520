"""Writes a precision into an ONNX graph, as Casts and Q/DQ pairs. `measure` times what `quantize` ships."""
