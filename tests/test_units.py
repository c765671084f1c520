import random

import pytest

from roofline.units import duration, rough, rough_duration, rough_range, speedup


@pytest.mark.parametrize(
    ("ms", "forecast", "measured"),
    [
        (0.000734, "0.73 µs", "0.73 µs"),
        (0.0299, "30 µs", "29.9 µs"),
        (0.1264, "130 µs", "126 µs"),
        (0.996, "1.0 ms", "996 µs"),
        (9.96, "10 ms", "9.96 ms"),
        (999.7, "1.0 s", "1.00 s"),
        (-0.0456, "-46 µs", "-45.6 µs"),
        (0, "0 µs", "0 µs"),
    ],
)
def test_a_forecast_has_two_digits_and_a_measurement_three(ms, forecast, measured):
    assert (rough_duration(ms), duration(ms)) == (forecast, measured)


def test_ranges_and_gains():
    assert rough_range(1.14, 1.52) == "1.1 to 1.5 ms"
    assert rough_range(0.904, 1.23) == "900 µs to 1.2 ms"
    assert (speedup(1.372), speedup(1.372, measured=True), speedup(0.523)) == ("1.4x", "1.37x", "0.52x")


def test_rough_is_the_nearest_number_of_two_digits():
    draw = random.Random(0)
    for value in (10 ** draw.uniform(-4, 8) for _ in range(2000)):
        text = rough(value).replace(",", "")
        assert float(text) == pytest.approx(value, rel=0.05)
        digits = text.replace(".", "").lstrip("0")
        assert len(digits) >= 2 and not digits[2:].strip("0")
