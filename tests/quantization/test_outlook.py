"""The loss that picks a plan, which a few changed answers must not sway."""

import numpy as np
import pytest

from tests.quantization.outputs import judgement_of

TOLERANCE = 0.01


def odds(random):
    """Two classes, and log-odds that are even from -16 to 16."""
    return {"y": np.array([[0, random.uniform(-16, 16)]])}


def noise(deviation):
    def change(outputs, random):
        outputs["y"][0, 1] += random.normal(0, deviation)

    return change


def drawn_label(random):
    """As often right as the model believes."""
    return lambda outputs: np.array(int(random.uniform() < 1 / (1 + np.exp(-outputs["y"][0, 1]))))


def true_drop(deviation):
    """With labels drawn like that, on a million samples."""
    random = np.random.default_rng(0)
    before = random.uniform(-16, 16, 10**6)
    yes = 1 / (1 + np.exp(-before))
    right = [np.where(each > 0, yes, 1 - yes).mean() for each in (before, random.normal(before, deviation))]
    return 1 - right[1] / right[0]


def share_passed(figure, deviation, labelled, count):
    found = []
    for seed in range(40):
        labels = drawn_label(np.random.default_rng(1000 + seed)) if labelled else None
        found.append(judgement_of(odds, noise(deviation), count, "classification", labels, seed)[1])
    return np.mean([getattr(judgement, figure) <= TOLERANCE for judgement in found])


@pytest.mark.parametrize("labelled", [False, True])
def test_a_plan_that_loses_a_third_of_the_tolerance_is_mostly_picked(labelled):
    assert true_drop(0.65) == pytest.approx(TOLERANCE / 3, rel=0.1)
    assert share_passed("outlook", 0.65, labelled, 90) >= 0.85


@pytest.mark.parametrize("labelled", [False, True])
def test_a_plan_that_loses_twice_the_tolerance_is_seldom_picked(labelled):
    assert true_drop(1.8) == pytest.approx(2 * TOLERANCE, rel=0.1)
    assert share_passed("outlook", 1.8, labelled, 90) <= 0.1


def test_changed_answers_count_where_chance_cannot_explain_them():
    def near_ties(random):
        return {"y": np.array([[0, random.choice([-0.1, 0.1, 16, -16])]])}

    def tipped(outputs, random):
        outputs["y"][0, 1] -= 0.2 * np.sign(outputs["y"][0, 1])

    judgement = judgement_of(near_ties, tipped, 200, "classification")[1]
    assert judgement.outlook == judgement.accuracy.loss_low > TOLERANCE


@pytest.mark.parametrize("labelled", [False, True])
def test_a_second_try_seldom_passes_a_plan_that_is_over_the_tolerance(labelled):
    assert true_drop(1.3) == pytest.approx(1.2 * TOLERANCE, rel=0.1)
    assert share_passed("cautious_loss", 1.3, labelled, 90) <= 0.1
