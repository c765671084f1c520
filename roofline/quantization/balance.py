"""Chooses each tensor's limit, and how far to rescale each channel of a stream, for the least loss at the outputs.

One scale serves all of a tensor's channels, so the small ones get few steps. Rescaling gives each the range that suits
it: tight where its rounding matters, and with room for new inputs where it does not. But raising a channel lowers the
weights that read it, which then get few steps in turn. The factors share that burden, as in SmoothQuant (Xiao et al.,
2023): range ** strength / weight ** (1 - strength).
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from roofline.ir import Array
from roofline.quantization.effects import NEAR_PEAK, Effects, Subject, WeightEffect
from roofline.rewrite.channels import Stream
from roofline.rewrite.editable import stored_operand
from roofline.rewrite.qdq import channel_axis

_LIMITS = 2 ** (np.arange(-24, 13) / 8)  # to try, as shares of a tensor's peak
_RANGES = 2 ** np.concatenate([np.arange(-12, 8) / 8, np.arange(2, 12) / 2])  # and of a channel's
_FACTORS = (1 / 128, 4)  # the least and the most
_NEAR = 1.2  # how far a limit may move, to suit a bunched tensor
_STRENGTHS = (0.85, 0.7, 0.5)
_WORTHWHILE = 0.9  # of the loss with no factors
_LEFT_BY_ROUNDING = 0.5  # of the weights' noise
_FP8_NOISE = 2.0**-6 / 12 * 0.54  # its mean squared relative error, with 3 bits after the point


class _Weight:
    """The loss of rounding one product's weight."""

    def __init__(self, weight: Array, axis: int, groups: int, effect: WeightEffect) -> None:
        outputs = weight.shape[axis]
        self.largest = np.abs(np.moveaxis(weight, axis, 0)).reshape(outputs, weight.shape[1 - axis], -1)
        self.window = self.largest.shape[2]
        self.largest = np.einsum("oiw->woi", self.largest).max(0).reshape(groups, outputs // groups, -1)
        count = effect.samples
        self.means = np.square(np.asarray(effect.mean) / count)
        self.variances = np.maximum(np.asarray(effect.energy) / count - self.means, 0)
        self.noise, self.bias = (np.reshape(each, (groups, -1)) / count for each in (effect.noise, effect.bias))

    def loss(self, factors: Array, compensated: bool) -> float:
        groups = len(self.largest)
        steps = np.square((self.largest * factors.astype(np.float32).reshape(groups, 1, -1)).max(2) / 127)
        variances, means = ((each / factors**2).reshape(groups, -1).sum(1) for each in (self.variances, self.means))
        noise, bias = (steps * self.noise).sum(1) @ variances, (steps * self.bias).sum(1) @ means
        return float(self.window / 12 * (_LEFT_BY_ROUNDING * noise if compensated else noise + bias))

    @property
    def profile(self) -> Array:
        """Each input channel's largest weight, where every output's largest is 1."""
        return np.asarray((self.largest / np.maximum(self.largest.max(2, keepdims=True), 1e-30)).max(1).ravel())


class Balance:
    def __init__(self, subject: Subject, effects: Effects) -> None:
        self.effects, self.tensors = effects, effects.by_tensor()
        self.weights = {}
        for node in subject.model.graph:
            if node.name in effects.weights and (weight := stored_operand(node, 1)) is not None:
                groups, effect = node.attributes.get_int("group", 1), effects.weights[node.name]
                self.weights[node.name] = _Weight(weight.numpy(), channel_axis(node), groups, effect)
        self.start(shifted=(), compensated=())

    def start(self, shifted: Collection[str], compensated: Collection[str]) -> None:
        """With no factors yet. The `shifted` tensors have twice the steps, and the `compensated` nodes round better."""
        self.shifted, self.compensated = shifted, compensated
        self.divisors = {name: np.ones(len(effect.noise)) for name, effect in self.tensors.items()}

    def limits(self) -> dict[str, float]:
        limits = {name: self._best_limit(name, divisors)[0] for name, divisors in self.divisors.items()}
        return limits | {name: self._best_step(name, limits[name]) for name in self.effects.rounding}

    def rescale(self, whole: Stream, quantized: Collection[str]) -> Array | None:
        """Finds its factors, for the tensors that are `quantized`, and takes them on. None if they gain little."""
        products = [product for product in whole.products if product.tensor in quantized]
        stream = replace(whole, spans=[span for span in whole.spans if span.tensor in quantized], products=products)
        if not any(self.tensors[name].noise.any() for name, _ in stream.spans):
            return None
        trials = [(self._loss(stream, factors), factors) for factors in self._candidates(stream)]
        loss, best = min(trials, key=lambda trial: trial[0])
        if not loss < _WORTHWHILE * self._loss(stream, np.ones(stream.width)):
            return None
        best = np.array([float(f"{number:.4g}") for number in best])  # as the cache holds them
        self.divisors |= self._divided(whole, best)
        return best

    def losses(self, limits: Mapping[str, float]) -> dict[str, float]:
        """Of each node, if it alone is INT8."""
        losses: dict[str, float] = {}
        for (node, position), effect in self.effects.inputs.items():
            name = self.effects.tensors[node, position]
            loss = effect.loss(limits[name] * self.divisors[name], self._steps(name)).sum()
            if position == 0 and node in self.weights:
                loss += self._weight_loss(node, self.divisors[name])
            losses[node] = losses.get(node, 0.0) + float(loss)
        return losses

    def _steps(self, tensor: str) -> int:
        return 255 if tensor in self.shifted else 127

    def _weight_loss(self, node: str, divisors: Array) -> float:
        weight = self.weights[node]
        fits = len(divisors) == len(weight.means)  # not where another reader takes other channels of the tensor
        return weight.loss(divisors if fits else np.ones(len(weight.means)), node in self.compensated)

    def _best_limit(self, name: str, divisors: Array) -> tuple[float, float]:
        """With its loss. Where nothing shows a tensor's effect, it keeps its whole range."""
        effect = self.tensors[name]
        peak = float((effect.peaks.largest / divisors).max())
        if not effect.noise.any():
            return peak, 0.0
        losses = effect.loss(peak * _LIMITS[:, None] * divisors, self._steps(name)).sum(1)
        return float(peak * _LIMITS[losses.argmin()]), float(losses.min())

    def _best_step(self, name: str, limit: float) -> float:
        """For a bunched tensor. A few samples show its real rounding only roughly, so half of that is believed."""
        effect = self.tensors[name]
        tried = float(effect.peaks.largest.max()) * NEAR_PEAK
        if not tried[0] / _NEAR < limit < tried[-1] * _NEAR:
            return limit
        assumed = effect.noise.sum() * np.square(tried / 127) / 12
        losses = effect.loss(tried[:, None] * self.divisors[name], 127).sum(1)
        return float(tried[(losses + (self.effects.rounding[name] - assumed) / effect.samples / 2).argmin()])

    def _spans(self, stream: Stream) -> list[tuple[str, slice]]:
        return [(name, slice(start, start + stream.width)) for name, start in stream.spans if name in self.tensors]

    def _divided(self, stream: Stream, factors: Array) -> dict[str, Array]:
        divisors = {name: self.divisors[name].copy() for name, _ in self._spans(stream)}
        for name, channels in self._spans(stream):
            divisors[name][channels] *= factors
        return divisors

    def _loss(self, stream: Stream, factors: Array) -> float:
        divisors = self._divided(stream, factors)
        readers = {product.node: product.tensor for product in stream.products if product.node in self.weights}
        from_weights = sum(self._weight_loss(node, divisors[tensor]) for node, tensor in readers.items())
        return from_weights + sum(self._best_limit(name, each)[1] for name, each in divisors.items())

    def _candidates(self, stream: Stream) -> Iterator[Array]:
        ranges = np.ones(stream.width)
        for _ in range(1 if len(self._spans(stream)) == 1 else 3):  # each tensor's limit moves with the factors
            ranges = self._best_ranges(stream, ranges)
        yield ranges
        profiles = [
            self.weights[node].profile[weight.start : weight.start + stream.width]
            for node, _, weight in stream.products
            if node in self.weights
        ]
        weights = np.max([np.full(stream.width, 1 / 32), *profiles], 0)
        for strength in _STRENGTHS:
            factors = ranges**strength / weights ** (1 - strength)
            yield factors * (ranges / factors).max()

    def _best_ranges(self, stream: Stream, factors: Array) -> Array:
        """The factor that suits each channel, at the limits that suit the given factors."""
        limits = {name: self._best_limit(name, each)[0] for name, each in self._divided(stream, factors).items()}
        spans = [(name, channels) for name, channels in self._spans(stream) if limits[name]]
        shares = [self.tensors[name].peaks.largest[channels] / limits[name] for name, channels in spans]
        tried = np.clip(_RANGES[:, None] * np.max([np.full(stream.width, _FACTORS[0]), *shares], 0), *_FACTORS)
        losses = np.zeros(tried.shape)
        for name, channels in spans:
            losses += self.tensors[name].part(channels).loss(limits[name] * tried, self._steps(name))
        best = np.take_along_axis(tried, losses.argmin(0)[None], 0)[0]
        return np.asarray(np.where(losses.any(0), best, 1))


def fp8_losses(effects: Effects) -> dict[str, float]:
    """Its errors are in proportion to the values, and a weight's reach the result about as its input's do."""
    losses: dict[str, float] = {}
    for (node, _), effect in effects.inputs.items():
        losses[node] = losses.get(node, 0.0) + 2 * _FP8_NOISE * float(effect.weighted.sum()) / max(effect.samples, 1)
    return losses
