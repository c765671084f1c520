"""The order in which to give layers up.

What a layer saves depends on its neighbours, as one float layer among INT8 ones costs conversions. So its loss is given
a price in time, and the planner finds the best plan at that price. As the price rises, layers drop out.
"""

from collections.abc import Mapping

import numpy as np

from roofline.quantization.plans import Plans
from roofline.quantization.sets import Progress

_PRICES = np.geomspace(1e-2, 1e4, 25)  # of the whole loss, in the fastest plan's time


def retreat_order(plans: Plans, losses: Mapping[str, float], progress: Progress) -> list[str]:
    """Of the layers that have `losses` and are not pinned."""
    kept = [name for name in losses if name in plans.free]
    unit = plans.forecast_ms(plans.fastest.placement) / (sum(losses.values()) or 1)
    order: list[str] = []
    for price in _PRICES:
        if not kept:
            break
        progress(f"Ranking layers: {len(order)} of {len(losses)}")
        chosen = set(plans.layers(plans.priced({name: price * unit * losses[name] for name in kept}, order)))
        order += _worst_first([name for name in kept if name not in chosen], losses)
        kept = [name for name in kept if name in chosen]
    return order + _worst_first(kept, losses)


def _worst_first(layers: list[str], losses: Mapping[str, float]) -> list[str]:
    """Layers that drop out together are mostly neighbours, so they go in the graph's order, from the worse end."""
    sizes = [losses[name] for name in layers]
    half = len(sizes) // 2
    return layers if sum(sizes[:half]) >= sum(sizes[len(sizes) - half :]) else layers[::-1]
