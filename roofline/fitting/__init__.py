"""Fits the forecast to a GPU: a suite of small graphs, their timings, and the constants that explain those."""
