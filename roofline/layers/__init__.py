"""Nodes -> kernels (what runs together) -> layers (kernels at a precision, and the conversions between them)."""
