"""Where to clip a tensor, from a histogram of its magnitudes.

ONNX Runtime's calibrators hold every activation of every sample in memory, and with its default bins its entropy
search tries one threshold only. So the histogram and the search are ours.
"""

import math

import numpy as np

from roofline.ir import Array

BINS = 4096  # at least half are in use
_LEVELS = 128


class Histogram:
    """Its range is a power of two. When that grows, bins merge in pairs, so the samples' order does not matter."""

    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self.largest = 0.0

    @property
    def span(self) -> float:
        return float(2.0 ** math.frexp(max(self.largest, 2.0**-40))[1])

    def add(self, values: Array) -> None:
        """The values must be finite."""
        magnitudes = np.abs(values, dtype=np.float32).ravel()
        old_span = self.span
        self.largest = max(self.largest, float(magnitudes.max(initial=0)))
        if (factor := min(round(self.span / old_span), BINS)) > 1:
            self.counts = np.pad(self.counts.reshape(-1, factor).sum(1), (0, BINS - BINS // factor))
        magnitudes *= np.float32(BINS / self.span)
        self.counts += np.bincount(magnitudes.astype(np.int16), minlength=BINS)

    def limit(self, method: str, percentile: float) -> float:
        width = self.span / BINS
        counts = self.counts[: int(self.largest / width) + 1]
        if method == "minmax" or len(counts) <= _LEVELS:
            return self.largest
        if method == "percentile":
            bins = int(np.searchsorted(np.cumsum(counts), counts.sum() * percentile / 100)) + 1
        else:
            bins = _least_divergent(counts)
        return min(bins * width, self.largest)


def _least_divergent(counts: Array) -> int:
    """The number of bins whose quantization to 128 levels loses least information (Kullback-Leibler)."""
    counts = counts.astype(np.float64)
    counts[0] = counts[1]  # a ReLU's zeros are exact at any scale
    # A value that repeats exactly, as over a plain background, is one tall bin that would pull the range down to it.
    neighbours = np.maximum(np.roll(counts, 1), np.roll(counts, -1))
    counts = np.minimum(counts, 2 * neighbours + 1)
    best, least = len(counts), math.inf
    for bins in range(len(counts), _LEVELS - 1, -8):
        kept = counts[:bins]
        reference = kept.copy()
        reference[-1] += counts[bins:].sum()
        filled = reference > 0
        level = np.arange(bins) * _LEVELS // bins
        spread = np.bincount(level, kept) / np.maximum(np.bincount(level, filled), 1)
        p = reference[filled] / reference.sum()
        q = np.maximum(spread[level][filled], 1e-4)
        divergence = float(np.sum(p * np.log(p * q.sum() / q)))
        if divergence < least and kept.sum() > 0.9 * counts.sum():
            best, least = bins, divergence
    return best
