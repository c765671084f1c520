"""Moves the most sensitive layers back to FP16, cheapest in time first, until the loss is within the tolerance.

Nothing here sees the samples that certify the model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from roofline.layers.placement import Placement, combine
from roofline.quantization.calibration import Calibration
from roofline.quantization.check import Checker
from roofline.quantization.feeds import Feed
from roofline.quantization.judge import Judgement
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.scales import shared_limits
from roofline.quantization.simulation import Simulation
from roofline.rewrite.editable import Editable
from roofline.rewrite.rounding import Means

_RANKING_MACS = 4e12  # about what ranking may cost: a large model is ranked on fewer samples
_FEWEST_RANKING = 4

Build = Callable[[Placement, Calibration], Editable]


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    calibration: Calibration
    sensitivity: dict[str, float] = field(default_factory=dict)
    tried: Sequence[tuple[Placement, float]] = ()  # each with its loss


class Search:
    def __init__(self, plans: Plans, reference: Editable, checker: Checker, means: Means) -> None:
        self.plans, self.checker, self.tolerance = plans, checker, checker.judge.tolerance
        self.simulation = Simulation(reference, combine(plans.dtype, plans.options.values()), means)

    def run(self, calibrations: Sequence[Calibration], build: Build) -> Outcome:
        calibration, fastest = self._best_calibration(calibrations)
        sensitivity = self._sensitivity(calibration)
        order = self._retreats(sensitivity)
        tried = {0: (self.plans.fastest.placement, fastest)}

        def passes(held: int) -> bool:
            if held not in tried:
                placement = self.plans.without(order[:held]).placement
                if not placement.quantizes:
                    return True
                tried[held] = placement, self._try(placement, calibration)
            # With room for chance, since a plan that only just passes here would fail its certificate half the time.
            return tried[held][1].cautious_loss <= self.tolerance

        low, high = -1, len(order)
        while high - low > 1:  # a few layers often do, so start small
            middle = min(4 * low + 4, (low + high) // 2)
            low, high = (low, middle) if passes(middle) else (middle, high)
        plan = self._first_that_holds([order[: high + more] for more in (0, 1, 4, 16)], calibration, build)
        losses = [(placement, judgement.accuracy.loss) for _, (placement, judgement) in sorted(tried.items())]
        return Outcome(plan, calibration, sensitivity, losses)

    def _best_calibration(self, calibrations: Sequence[Calibration]) -> tuple[Calibration, Judgement]:
        """The one under which the fastest plan loses least, if it then holds or is far better than under the first.

        A large loss comes from a few layers that will move back anyway, so it says little of which suits the rest.
        """
        judged = [(calibration, self._try(self.plans.fastest.placement, calibration)) for calibration in calibrations]
        usual, best = judged[0], min(judged, key=lambda pair: pair[1].cautious_loss)
        return best if best[1].cautious_loss <= max(self.tolerance, usual[1].cautious_loss / 2) else usual

    def _first_that_holds(self, retreats: Sequence[Sequence[str]], calibration: Calibration, build: Build) -> Plan:
        """The real graph rounds to FP16 as well, so it can do worse than the simulation."""
        for held in dict.fromkeys(map(tuple, retreats)):
            plan = self.plans.without(held)
            if not plan.placement.quantizes:
                return plan
            if self.checker.pick_model(build(plan.placement, calibration)).accuracy.loss <= self.tolerance:
                return plan
        return self.plans.safest

    def _switches(self, placement: Placement, calibration: Calibration) -> Feed:
        return self.simulation.switches(placement, shared_limits(self.plans.flow, placement, calibration.all_limits()))

    def _try(self, placement: Placement, calibration: Calibration) -> Judgement:
        return self.checker.pick("Trying a plan", self.simulation.session, self._switches(placement, calibration))

    def _sensitivity(self, calibration: Calibration) -> dict[str, float]:
        """Each layer's loss when it alone is INT8, worst first."""
        layers = self.plans.layers(self.plans.fastest.placement)
        workload = self.plans.flow.workload
        macs = len(layers) * workload.macs / (workload.graph.batch or 1)
        count = max(int(_RANKING_MACS / max(macs, 1)), _FEWEST_RANKING)
        losses = {}
        for number, name in enumerate(layers, 1):
            switches = self._switches(self.plans.options[name], calibration)
            step = f"Ranking layer {number}/{len(layers)}"
            losses[name] = self.checker.rank(step, self.simulation.session, switches, count)
        return dict(sorted(losses.items(), key=lambda item: -item[1]))

    def _retreats(self, sensitivity: Mapping[str, float]) -> list[str]:
        """The order in which to give layers up: by the loss that each removes for the time that it costs."""
        full = self.plans.fastest.placement
        full_ms = self.plans.forecast_ms(full)

        def worth(name: str) -> float:
            without = full.without(self.plans.options[name].activations)
            return sensitivity[name] / max(self.plans.forecast_ms(without) - full_ms, full_ms / 1000)

        return sorted((name for name in sensitivity if name in self.plans.free), key=worth, reverse=True)
