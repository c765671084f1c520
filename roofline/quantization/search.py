"""Moves layers back to FP16, those that lose most for the time they save first, until the loss is within the tolerance.

Estimates put the layers in order and say which plan to try next. Only a run of a plan's real graph passes it. Nothing
here sees the samples that certify the model.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from roofline.layers.placement import Placement
from roofline.quantization.calibration import Calibration
from roofline.quantization.check import Checker
from roofline.quantization.judge import Judgement
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.retreats import layer_losses, retreat_order
from roofline.rewrite.editable import Editable

_MOST_TRIALS = 10
_GUESSES = 3  # after so many trials by the estimates, each one must also cut the plans that are left by a third
_AIM = 0.92  # of the tolerance, so that a trial is likelier to pass than to fail
_NEGLIGIBLE = 1.02  # a gain in time that is not worth another trial

Build = Callable[[Placement, Calibration], Editable]


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    calibration: Calibration
    sensitivity: dict[str, float] = field(default_factory=dict)  # each layer's share of the fastest plan's loss
    tried: Sequence[tuple[Placement, float]] = ()  # each with its loss


class Search:
    def __init__(self, plans: Plans, checker: Checker, calibration: Calibration, build: Build) -> None:
        self.plans, self.checker, self.calibration, self.build = plans, checker, calibration, build
        self.tolerance = checker.judge.tolerance
        self.tried: dict[int, tuple[Placement, Judgement]] = {}  # by how many layers are held

    def run(self) -> Outcome:
        losses, plan = layer_losses(self.plans, self.calibration), self.plans.fastest
        if not self._passes(0, plan.placement):
            plan = self._retreat(losses)
        whole = min(max(self.tried[0][1].accuracy.loss, 0), 1) / (sum(losses.values()) or 1)
        sensitivity = {name: whole * losses[name] for name in sorted(losses, key=losses.__getitem__, reverse=True)}
        tried = [(placement, judgement.accuracy.loss) for _, (placement, judgement) in sorted(self.tried.items())]
        return Outcome(plan, self.calibration, sensitivity, tried)

    def _retreat(self, losses: Mapping[str, float]) -> Plan:
        order = retreat_order(self.plans, losses, self.checker.progress)
        pinned = sum(losses[name] for name in losses.keys() - order)
        left = list(accumulate((losses[name] for name in reversed(order)), initial=pinned))[::-1]
        failing, passing, best = 0, len(order), self.plans.safest
        for trial in range(_MOST_TRIALS):
            held = self._guess(left, failing, passing)
            if trial >= _GUESSES or (held == passing and passing not in self.tried):
                third = (passing - failing) // 3
                held = min(max(held, failing + third), passing - max(third, 1))
            if not failing < held < passing:
                break
            plan = self.plans.without(order[:held])
            if best.placement.quantizes and self._time(best) < _NEGLIGIBLE * self._time(plan):
                passing = held
            elif not plan.placement.quantizes or self._passes(held, plan.placement):
                passing, best = held, plan
            else:
                failing = held
        return best

    def _guess(self, left: Sequence[float], failing: int, passing: int) -> int:
        """The fewest layers to hold that should pass: `left` is the estimated loss, and the trials give its scale."""
        low, power = self.tried[failing][1].outlook, 1.0
        high = self.tried[passing][1].outlook if passing in self.tried else 0
        if not math.isfinite(low) or not left[failing]:
            return min(4 * failing + 3, (failing + passing + 1) // 2)
        if high > 0 and 0 < left[passing] < left[failing]:
            power = math.log(high / low) / math.log(left[passing] / left[failing])
        guesses = ((held, low * (left[held] / left[failing]) ** power) for held in range(failing + 1, passing))
        return next((held for held, loss in guesses if loss <= _AIM * self.tolerance), passing)

    def _passes(self, held: int, placement: Placement) -> bool:
        """With room for chance, since a plan that only just passes here would fail its certificate half the time."""
        known = next((judgement for other, judgement in self.tried.values() if other == placement), None)
        judgement = known or self.checker.pick_model(self.build(placement, self.calibration))
        self.tried[held] = placement, judgement
        return judgement.outlook <= self.tolerance

    def _time(self, plan: Plan) -> float:
        return self.plans.forecast_ms(plan.placement)
