"""The fit finds constants that are known, from timings made with them."""

import random
from dataclasses import replace

import pytest

from benches import kernel_table
from roofline.fitting.fit import FROM_TIMES, fit, forecasts, with_constants
from roofline.fitting.timings import layer_timings
from roofline.target.constants import Constants
from roofline.target.target import load_target

TARGET = with_constants(load_target("a100", "10"), Constants())


def timings_under(constants, seed):
    """Of real layers, with 3% of noise, and one in twenty three times as slow."""
    generator = random.Random(seed)
    graphs = [timed for (_, release), timed in kernel_table.read().items() if release == "8.6"][:12]
    timings = [timing._replace(weight=1.0) for timed in graphs for timing in layer_timings(timed, TARGET)]
    noises = [generator.gauss(1, 0.03) * (3 if generator.random() < 0.05 else 1) for _ in timings]
    return [t._replace(ms=ms * noise) for t, ms, noise in zip(timings, forecasts(timings, constants), noises)]


@pytest.mark.parametrize("seed", range(3))
def test_it_recovers_constants_through_noise_and_outliers(seed):
    generator, start = random.Random(seed), TARGET.constants
    names = ("latency_us", "conv", "depthwise", "reformat")
    truth = replace(start, **{name: getattr(start, name) * generator.uniform(0.5, 0.9) for name in names})
    found = fit(timings_under(truth, seed), start, names, pull=0.01)
    for name in FROM_TIMES:
        assert getattr(found, name) == pytest.approx(getattr(truth, name), rel=0.08 if name in names else 0)


def test_a_constant_that_nothing_shows_follows_the_others_of_its_kind():
    start = TARGET.constants
    slower = ("streaming", "pooling", "reformat", "copying", "contracting")
    truth = replace(start, **{name: getattr(start, name) / 2 for name in slower})
    timings = [t for t in timings_under(truth, 0) if t.layers[0][0].family != "resize"]
    found = fit(timings, start, [*slower, "resizing", "key_ns"], pull=0.01)
    assert 0.5 < found.resizing / start.resizing < 0.7
    assert found.key_ns == start.key_ns
