"""The order in which to give layers up.

What a layer saves depends on its neighbours, as one float layer among INT8 ones costs conversions. So its loss is given
a price in time, and the planner finds the best plan at that price. As the price rises, layers drop out.
"""

from collections.abc import Collection, Mapping

import numpy as np

from roofline.quantization.calibration import Calibration
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.sets import Progress

_PRICES = np.geomspace(1e-2, 1e4, 25)  # of the whole loss, in the fastest plan's time
_RESERVE = 0.5  # of the picked plan's estimated loss


def layer_losses(plans: Plans, calibration: Calibration) -> dict[str, float]:
    """Estimated, for the fastest plan's layers."""
    by_node, options = calibration.sensitivity, plans.options
    return {
        name: sum(by_node.get(node, 0.0) for node in sorted({node for node, _ in options[name].activations}))
        for name in plans.layers(plans.fastest.placement)
    }


def reserve_plan(plans: Plans, picked: Plan, losses: Mapping[str, float], progress: Progress) -> Plan:
    """The best with half of its estimated loss, and no layer that it lacks."""
    kept = {name: losses.get(name, 0.0) for name in plans.layers(picked.placement)}
    others = plans.free.difference(kept)
    left, held = sum(kept.values()), set(others)
    for name in retreat_order(plans, kept, progress, others):
        held.add(name)
        if (left := left - kept[name]) <= _RESERVE * sum(kept.values()):
            break
    return Plan(plans.without(held).placement, picked.held | (held - others))


def retreat_order(
    plans: Plans, losses: Mapping[str, float], progress: Progress, held: Collection[str] = ()
) -> list[str]:
    """Of the layers that have `losses` and are not pinned. Those `held` are out already."""
    kept = [name for name in losses if name in plans.free]
    unit = plans.forecast_ms(plans.fastest.placement) / (sum(losses.values()) or 1)
    order: list[str] = []
    for price in _PRICES:
        if not kept:
            break
        progress(f"Ranking layers: {len(order)} of {len(losses)}")
        prices = {name: price * unit * losses[name] for name in kept}
        chosen = set(plans.layers(plans.priced(prices, [*held, *order])))
        order += _worst_first([name for name in kept if name not in chosen], losses)
        kept = [name for name in kept if name in chosen]
    return order + _worst_first(kept, losses)


def _worst_first(layers: list[str], losses: Mapping[str, float]) -> list[str]:
    """Layers that drop out together are mostly neighbours, so they go in the graph's order, from the worse end."""
    sizes = [losses[name] for name in layers]
    half = len(sizes) // 2
    return layers if sum(sizes[:half]) >= sum(sizes[len(sizes) - half :]) else layers[::-1]
