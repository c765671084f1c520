"""How far each channel of a tensor reaches, and how far it may reach on inputs that were not seen."""

import copy

import numpy as np

from roofline.ir import Array

_KEPT = 9  # of each channel's highest peaks, one a sample
_CAUTION = 1.5  # real tails are longer than exponential ones
_LEAST_TAIL = 0.02  # of the usual channel's peak, for one that is mostly zero and may wake up


class Peaks:
    def __init__(self, width: int) -> None:
        self.highest = np.zeros((_KEPT, width), np.float32)  # in rising order
        self.samples = 0
        self.active = np.zeros(width)  # the samples in which a channel is not zero throughout

    def add(self, peaks: Array) -> None:
        self.highest = np.sort(np.vstack([self.highest, peaks.astype(np.float32)]), 0)[1:]
        self.samples += 1
        self.active += peaks > 0

    def part(self, channels: slice) -> "Peaks":
        part = copy.copy(self)
        part.highest, part.active = self.highest[:, channels], self.active[channels]
        return part

    @property
    def largest(self) -> Array:
        return np.asarray(self.highest[-1])

    def excess(self, limits: Array) -> Array:
        """The mean square by which a new sample's peak will pass each of `limits`, which are (any, channel).

        The highest peaks are taken to have an exponential tail.
        """
        count = int(np.clip(self.samples // 3, 1, _KEPT - 1))
        base = self.highest[-count - 1]
        tail = _CAUTION * (self.highest[-count:].mean(0) - base)
        if (rare := self.active < self.samples / 2).any() and self.active.any():
            tail[rare] = np.maximum(tail[rare], _LEAST_TAIL * np.median(self.largest[self.active > 0]))
        below = np.maximum(base - limits, 0)
        decay = np.exp(np.maximum((base - limits - below) / np.maximum(tail, 1e-20), -40))
        return np.asarray((np.square(tail + below) + np.square(tail)) * decay * (count / max(self.samples, 1)))
