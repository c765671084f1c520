"""Calibrates a model on samples, writes the plan into it, and checks what that does to its accuracy."""
