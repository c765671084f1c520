"""Renderers. Each takes a saved or fresh result, and nothing else."""
