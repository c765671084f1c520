"""Finds the fastest placement, conversions included.

A tensor costs a conversion unless its writer and all its readers agree. Costs of that form have an exact minimum,
which a minimum cut finds.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from roofline.ir import Tensor
from roofline.layers.engine import Engine
from roofline.layers.formats import Wanted, also, quantized_format
from roofline.layers.kernel import CONTRACTIONS, Kernel
from roofline.layers.placement import Placement, combine
from roofline.plan.cost import Cost
from roofline.plan.mincut import Choices
from roofline.terms import Family

_PINNED_GAIN = 1e9  # more than any time


class _Cases(NamedTuple):
    """What is wanted of a tensor if none, some or all of its undecided readers are quantized."""

    none: Wanted
    some: Wanted
    every: Wanted
    readers: int = 0  # how many are undecided


class _Prices(NamedTuple):
    """What the choices around one kernel cost."""

    by_readers: dict[int, tuple[float, float, float]]  # its time in floats in each of an output's three cases
    extra_alone: float = 0.0  # of quantizing it and none of its readers
    saving_together: float = 0.0  # what it then saves by handing its readers quantized values directly


def fastest_kernels(
    engine: Engine, cost: Cost, settled: Placement, options: Mapping[Kernel, Placement], pinned: Iterable[Kernel] = ()
) -> list[Kernel]:
    """The `options` to add to the `settled` placement, in its type. The `pinned` ones are taken if they can be."""
    options = {kernel: options[kernel] for kernel in _leading_to_a_gain(list(options), options)}
    cut = _Cut(engine, cost, settled, options)
    for tensor in engine.flow.workload.graph.inputs:
        cut.price_input(tensor)
    for kernel in engine.kernels:
        cut.price_kernel(kernel)
    for kernel in options.keys() & pinned:
        cut.choices.cost(cut.choice[kernel], -_PINNED_GAIN)
    chosen = cut.choices.solve()
    return _leading_to_a_gain([kernel for kernel in options if cut.choice[kernel] in chosen], options)


def _leading_to_a_gain(kernels: list[Kernel], pairs: Mapping[Kernel, Placement]) -> list[Kernel]:
    """Without the weightless kernels whose result nothing reads quantized. Their pairs would only lose digits."""
    read_quantized: set[Tensor] = set()
    kept = []
    for kernel in reversed(kernels):
        if _gains_by_itself(kernel) or any(access.tensor in read_quantized for access in kernel.outputs):
            kept.append(kernel)
            edges = pairs[kernel].activations
            read_quantized.update(access.tensor for access in kernel.inputs if not edges.isdisjoint(access.edges))
    return kept[::-1]


def _gains_by_itself(kernel: Kernel) -> bool:
    """A product does. So does a pooling that shrinks a map, which its producer can then write quantized."""
    if kernel.family != Family.POOL:
        return kernel.family in CONTRACTIONS
    return sum(access.elements for access in kernel.outputs) < sum(access.elements for access in kernel.inputs)


class _Cut:
    def __init__(self, engine: Engine, cost: Cost, settled: Placement, options: Mapping[Kernel, Placement]) -> None:
        self.engine, self.cost, self.settled, self.options = engine, cost, settled, options
        self.choices = Choices()
        self.prices: dict[Hashable, _Prices] = {}
        self.choice = {kernel: self.choices.add() for kernel in options}
        self.undecided: dict[Tensor, list[int]] = {}  # the choices that would quantize each tensor
        self.decided = engine.wanted_outside(settled)  # what its other readers want
        self.if_float: dict[Tensor, Wanted] = defaultdict(frozenset)  # what the undecided ones want otherwise
        for kernel in engine.kernels:
            for access, want in zip(kernel.inputs, engine.signatures.wants(kernel, settled)):
                if kernel in options and not options[kernel].activations.isdisjoint(access.edges):
                    self.undecided.setdefault(access.tensor, []).append(self.choice[kernel])
                    self.if_float[access.tensor] = also(self.if_float[access.tensor], want)
                else:
                    self.decided[access.tensor] = also(self.decided[access.tensor], want)

    def cases(self, tensor: Tensor) -> _Cases:
        decided = self.decided[tensor]
        if tensor not in self.undecided:
            return _Cases(decided, decided, decided)
        none, quantized = decided | self.if_float[tensor], quantized_format(self.settled.dtype)
        return _Cases(none, also(none, quantized), also(decided, quantized), len(self.undecided[tensor]))

    def price_input(self, tensor: Tensor) -> None:
        if tensor in self.undecided:
            none, some, every, _ = self.cases(tensor)
            layers = [self.engine.layers_of_input(tensor, wanted) for wanted in (none, some, every)]
            self._price_readers(tensor, *map(self.cost.of_part, layers))

    def price_kernel(self, kernel: Kernel) -> None:
        outputs = [access.tensor for access in kernel.outputs]
        readers = [choice for tensor in outputs for choice in self.undecided.get(tensor, ())]
        if kernel not in self.options and not readers:
            return
        cases = tuple(map(self.cases, outputs))
        situation = self.engine.signatures.situation
        key: Hashable = kernel
        if self.cost.repeats:
            pairs = self.options.get(kernel)
            key = situation(kernel, self.settled), pairs and situation(kernel, pairs), cases
        if (prices := self.prices.get(key)) is None:
            prices = self.prices[key] = self._prices(kernel, cases)
        for position, times in prices.by_readers.items():
            self._price_readers(outputs[position], *times)
        if kernel in self.options:
            self.choices.cost(self.choice[kernel], prices.extra_alone)
            if readers:
                self.choices.gain_if_all([self.choice[kernel], *readers], prices.saving_together)

    def _prices(self, kernel: Kernel, cases: tuple[_Cases, ...]) -> _Prices:
        def time(placement: Placement, wanted: list[Wanted]) -> float:
            return self.cost.of_part(self.engine.layers_of_kernel(kernel, placement, wanted))

        float_readers = [case.none for case in cases]
        as_float = float_among_quantized = time(self.settled, float_readers)
        by_readers = {}
        for position, case in enumerate(cases):
            if case.readers:
                before, after = float_readers[:position], float_readers[position + 1 :]
                every = time(self.settled, [*before, case.every, *after])
                # With one reader there is no case between none and all.
                some = max(as_float, every) if case.readers == 1 else time(self.settled, [*before, case.some, *after])
                by_readers[position] = as_float, some, every
                float_among_quantized += every - as_float
        if kernel not in self.options:
            return _Prices(by_readers)
        pairs = combine(self.settled.dtype, [self.options[kernel]], self.settled.fp32)
        extra_alone = time(pairs, float_readers) - as_float
        if not by_readers:
            return _Prices(by_readers, extra_alone)
        together = time(pairs, [case.every for case in cases])
        return _Prices(by_readers, extra_alone, float_among_quantized + extra_alone - together)

    def _price_readers(self, tensor: Tensor, none: float, some: float, every: float) -> None:
        self.choices.cost_if_any(self.undecided[tensor], some - none)
        self.choices.gain_if_all(self.undecided[tensor], some - every)
