"""Whether boosted trees on the forecast's residuals would do better on unseen families: python -m benches.learned"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from benches.fit_forecast import H100_START, SUITE_WEIGHTS, fit_kernels, hopper_folds, suite_timings, timings_of
from roofline.cost.demand import demand_of
from roofline.cost.estimate import estimate_ms
from roofline.fitting.fit import with_constants, with_traffic
from roofline.terms import BITS, Family, Role


def features(layer, traffic, target):
    """The physical forecast comes first."""
    demand = demand_of(layer, target, traffic)
    ms, sizes = estimate_ms(demand), layer.products[0] if layer.products else (0,) * 5
    parts = demand.tensor_ms, demand.l2_ms, demand.cuda_ms, demand.dram_ms, demand.epilogue_ms
    inputs, outputs = ([o for o in layer.operands if o.role == role] for role in (Role.INPUT, Role.OUTPUT))
    shape = outputs[0].shape if outputs and outputs[0].shape else (1,)
    alignments = [min(size & -size, 128) for size in (*sizes[1:3], shape[:2][-1])]
    amounts = layer.vector_flops, layer.transcendentals, sum(operand.bytes for operand in outputs)
    kind = list(Family).index(layer.family), BITS[layer.precision], layer.activated, layer.mask_rows
    counts = len(inputs), len(outputs), len(shape), shape[-1], layer.bytes
    return [ms, *kind, *sizes, *alignments, *counts, *np.divide(parts, ms), *np.divide(amounts, layer.bytes or 1)]


def errors(release):
    """For each engine, with its family left out: the physical model's, and the corrected one's."""
    suite, (_, *folds) = suite_timings(release), hopper_folds(release)
    for engines, left_out in folds:
        kernels = [t for t in suite + timings_of(engines, H100_START, {}) if len(t.layers) == 1]
        target = with_constants(suite[0].target, fit_kernels(suite, engines))
        rows = np.array([features(*timing.layers[0], target) for timing in kernels])
        trees = HistGradientBoostingRegressor(
            loss="absolute_error", max_iter=150, learning_rate=0.06, max_depth=5, categorical_features=[1]
        )
        trees.fit(rows, np.log([t.ms for t in kernels] / rows[:, 0]), np.sqrt([t.weight for t in kernels]))
        for engine in left_out:
            rows = np.array([features(*each, target) for each in with_traffic(engine.layers(target), target)])
            times = rows[:, 0].sum(), rows[:, 0] @ np.exp(trees.predict(rows))
            yield np.array(times) / engine.latency_ms - 1


if __name__ == "__main__":
    for release in SUITE_WEIGHTS:
        off = np.abs(list(errors(release)))
        for label, column in zip(("physical", "corrected"), off.T):
            print(f"{release}, {label}: {column.mean():.1%} on average, {column.max():.0%} at worst")
