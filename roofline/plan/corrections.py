"""The planner's costs, corrected by the layers of engines that were timed."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from roofline.layers.layer import Layer
from roofline.plan.cost import Cost
from roofline.result.analysis import LayerResult, Run
from roofline.terms import BITS, Kind

_CONVERSIONS = "conversions"


class Corrections:
    """A layer's forecast is scaled by measured over forecast time, of the nearest group of layers that was timed."""

    def __init__(self, forecast: Cost) -> None:
        self.forecast = forecast
        self._measured: dict[Hashable, float] = defaultdict(float)  # summed over the engines, by group
        self._forecast: dict[Hashable, float] = defaultdict(float)

    def cost(self, optimism: float = 1.0) -> Cost:
        """`optimism` scales the 8-bit kernels that were never timed so. Below 1, it finds what may be worth a try."""

        def of_layer(layer: Layer) -> float:
            group = next((group for group in _groups(layer) if self._forecast.get(group)), None)
            ms = self._forecast_ms(layer) * (1 if group is None else self._measured[group] / self._forecast[group])
            untried = layer.kind == Kind.KERNEL and (layer.name, layer.precision) not in self._forecast
            return ms * optimism if untried and BITS[layer.precision] == 8 else ms

        def of_layers(layers: Sequence[Layer]) -> float:
            return sum(map(of_layer, layers))

        return Cost(of_layers, of_layers)

    def add(self, predicted: Sequence[Layer], run: Run) -> None:
        """`run` is the engine that TensorRT built where these layers were `predicted`. All its time goes to them.

        Reformats beyond the predicted conversions are charged to the kernels that they feed, in those very types.
        """
        kernels = [layer for layer in predicted if layer.kind == Kind.KERNEL]
        own_ms, before_ms = self._by_kernel(kernels, run)
        if not sum(own_ms.values()):
            return
        conversions_ms = sum(self._forecast_ms(layer) for layer in predicted if layer.kind != Kind.KERNEL)
        expected_ms = conversions_ms * sum(own_ms.values()) / sum(map(self._forecast_ms, kernels))
        reformats_ms = sum(before_ms.values())
        surplus = max(1 - expected_ms / reformats_ms, 0) if reformats_ms else 0
        self._note([_CONVERSIONS], reformats_ms * (1 - surplus), conversions_ms)
        ran_in = {node: row.precision for row in run.kernels() if row.kind == Kind.KERNEL for node in row.nodes}
        for layer in kernels:
            exact, *wider = _groups(layer)
            self._note([exact], own_ms[layer.name] + surplus * before_ms[layer.name], self._forecast_ms(layer))
            # TensorRT 8.6 ran depthwise INT8 layers in FP16 where they wrote floats, which says nothing of INT8.
            if ran_in.get(layer.name) == layer.precision:
                self._note(wider, own_ms[layer.name], self._forecast_ms(layer))

    def _by_kernel(self, kernels: Sequence[Layer], run: Run) -> tuple[dict[str, float], dict[str, float]]:
        """Each predicted kernel's own time, and that of the other rows before it. They add up to the latency."""
        owners = {node.name: layer for layer in kernels for node in layer.nodes}
        own_ms: dict[str, float] = defaultdict(float)
        before_ms: dict[str, float] = defaultdict(float)
        rows = run.kernels()
        scale, waiting_ms, last = run.ms / sum(row.ms for row in rows), 0.0, ""
        for row in rows:
            layers = _run_by(row, owners)
            if not layers:
                waiting_ms += row.ms * scale
                continue
            total_ms = sum(map(self._forecast_ms, layers))
            for layer in layers:
                own_ms[layer.name] += row.ms * scale * self._forecast_ms(layer) / total_ms
            before_ms[layers[0].name] += waiting_ms
            waiting_ms, last = 0.0, layers[-1].name
        before_ms[last] += waiting_ms
        return own_ms, before_ms

    def _note(self, groups: Sequence[Hashable], measured_ms: float, forecast_ms: float) -> None:
        for group in groups:
            self._measured[group] += measured_ms
            self._forecast[group] += forecast_ms

    def _forecast_ms(self, layer: Layer) -> float:
        return self.forecast.of_part([layer])


def _groups(layer: Layer) -> list[Hashable]:
    """That it belongs to, the narrowest first. The last holds every kernel."""
    if layer.kind != Kind.KERNEL:
        return [_CONVERSIONS, ()]
    name, precision, types = layer.name, layer.precision, tuple(operand.dtype for operand in layer.operands)
    return [(name, precision, types), (name, precision), layer.likeness, (precision, layer.family), precision, ()]


def _run_by(row: LayerResult, owners: dict[str, Layer]) -> list[Layer]:
    """The predicted kernels that a row leads. If none, it is a part of one that TensorRT did not fuse."""
    if row.kind != Kind.KERNEL:
        return []
    layers = {owners[node].name: owners[node] for node in row.nodes if node in owners}
    return [layer for name, layer in layers.items() if name in row.nodes] or list(layers.values())
