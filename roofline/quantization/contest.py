"""`--measure`: builds FP16, the plan and its rivals, and keeps the fastest engine that holds the tolerance.

Nothing here sees the samples that certify the model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic

from roofline.errors import RooflineError
from roofline.layers.placement import Placement
from roofline.plan.corrections import Corrections
from roofline.quantization.check import Checker
from roofline.quantization.engines import Built, Workshop
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.search import Outcome
from roofline.result.quantized import Ending, Origin
from roofline.rewrite.editable import Editable
from roofline.variants import Variants

_NOISE = 1.01  # builds with the same kernels mostly differ by under 0.5%, so a smaller gain than this is none
# A rival is the plan if the 8-bit kernels that were not timed yet took this share of their forecast.
_OPTIMISM = (0.8, 0.6)
_MOST_PLANS = 12
_REBUILDS = 2  # TensorRT times each kernel alone, and of two that tie there, one can take 45% longer in the engine


@dataclass(frozen=True)
class Entry:
    origin: Origin
    placement: Placement
    built: Built | None = None
    failure: str | None = None  # why TensorRT did not build or run it
    loss: float | None = None  # on the samples that pick; only an engine that would win is judged
    holds: bool | None = None


@dataclass(frozen=True)
class Standings:
    entries: list[Entry]  # in the order of their builds, the baseline first
    ending: Ending

    def engine_of(self, placement: Placement) -> Built | None:
        """Of several, the last that held, which is the fastest of those."""
        own = [entry for entry in self.entries if entry.placement == placement]
        winners = [entry for entry in reversed(own) if entry.holds]
        return next((entry.built for entry in (*winners, *own)), None)


def _is_faster(engine: Built | None, other: Built | None) -> bool:
    return engine is not None and other is not None and engine.ms * _NOISE < other.ms


@dataclass(frozen=True)
class Rules:
    workshop: Workshop
    budget_s: float  # from the end of the baseline, after which no rival is begun


def worth_timing(plans: Plans) -> Plans:
    """Where the forecast finds no gain, the GPU may. The plan is then the least hopeful one that has any 8 bits."""
    if plans.fastest.placement.quantizes:
        return plans
    hopeful = (plans.chosen_by(Corrections(plans.cost).cost(optimism)) for optimism in (*_OPTIMISM, 0.3, 0.0))
    return next((each for each in hopeful if each.fastest.placement.quantizes), plans)


class Contest:
    def __init__(
        self, rules: Rules, variants: Variants, checker: Checker, build: Callable[[Placement], Editable]
    ) -> None:
        self.workshop, self.budget_s = rules.workshop, rules.budget_s
        self.variants, self.checker, self.build = variants, checker, build
        self.entries: list[Entry] = []
        self.held: set[str] = set()  # the layers that are kept out of 8 bits for accuracy
        self.retreats, self.ending = 0, Ending.COMPLETE

    @property
    def standings(self) -> Standings:
        return Standings(list(self.entries), self.ending)

    def run(self, picked: Outcome, plans: Plans | None) -> Plan | None:
        """The winner, unless not even the baseline was timed. With no `plans`, `picked` is FP16 and has no rivals."""
        self.held = set(picked.plan.held)
        try:
            baseline = (plans.safest if plans else picked.plan).placement
            self.entries.append(Entry(Origin.BASELINE, baseline, self._built(Origin.BASELINE, baseline), holds=True))
            deadline = monotonic() + self.budget_s
            self.ending = self._rivals(picked, plans, deadline) if plans else Ending.COMPLETE
            if self.ending == Ending.COMPLETE:
                self.ending = self._rebuilds(deadline)
        except KeyboardInterrupt:
            self.ending = Ending.INTERRUPTED
        return Plan(self._leader.placement, frozenset(self.held)) if self.entries else None

    def beats_baseline(self, reserve: Placement) -> bool:
        """It is built for that, unless the user has interrupted."""
        if self.ending != Ending.INTERRUPTED and not self._was_built(reserve):
            try:
                self.entries.append(Entry(Origin.RESERVE, reserve, self._built(Origin.RESERVE, reserve)))
            except RooflineError as error:
                self.entries.append(Entry(Origin.RESERVE, reserve, failure=str(error)))
            except KeyboardInterrupt:
                self.ending = Ending.INTERRUPTED
        return _is_faster(self.standings.engine_of(reserve), self.entries[0].built if self.entries else None)

    def _rivals(self, picked: Outcome, plans: Plans, deadline: float) -> Ending:
        corrections, corrected = Corrections(plans.cost), 0
        if not self._was_built(picked.plan.placement):
            self._enter(Origin.PLAN, picked.plan.placement, picked, plans)
        while monotonic() < deadline:
            if corrected < len(self.entries):
                self._correct(corrections, self.entries[corrected], plans)
                corrected += 1
            elif len(self.entries) < _MOST_PLANS and (rival := self._next_rival(plans, corrections)):
                self._enter(*rival, picked, plans)
            else:
                return Ending.COMPLETE
        return Ending.BUDGET

    def _rebuilds(self, deadline: float) -> Ending:
        """These time every layer again, so each needs room for the longest build so far. TensorRT-RTX times none."""
        if self._leader.origin == Origin.BASELINE or self.workshop.machine.target.tensorrt.rtx:
            return Ending.COMPLETE
        for draw in range(1, _REBUILDS + 1):
            if monotonic() + max(entry.built.build_s for entry in self.entries if entry.built) >= deadline:
                return Ending.BUDGET
            self._raced(Origin.REBUILD, self._leader.placement, cautious=False, draw=draw)
        return Ending.COMPLETE

    def _correct(self, corrections: Corrections, entry: Entry, plans: Plans) -> None:
        if entry.built is None:
            return
        self.checker.progress(f"Engine {self.entries.index(entry) + 1}, {entry.origin}: tracing its kernels")
        if run := self.workshop.layer_times(entry.built, self.variants):
            corrections.add(plans.engine.layers(entry.placement), run)

    @property
    def _leader(self) -> Entry:
        """An engine is judged only if it beats all that held before it."""
        return next(entry for entry in reversed(self.entries) if entry.holds)

    def _was_built(self, placement: Placement) -> bool:
        return any(entry.placement == placement for entry in self.entries)

    def _built(self, origin: Origin, placement: Placement, draw: int = 0) -> Built:
        def progress(step: str) -> None:
            self.checker.progress(f"Engine {len(self.entries) + 1}, {origin}: {step}")

        progress("building")
        return self.workshop.build(self.build(placement), self.variants, placement, draw, progress)

    def _enter(self, origin: Origin, placement: Placement, picked: Outcome, plans: Plans) -> None:
        passed = {*plans.layers(picked.plan.placement), *plans.layers(self._leader.placement)}
        layers = [name for name in plans.layers(placement) if name in plans.free]
        new = [name for name in layers if name not in passed]
        entry = self._raced(origin, placement, cautious=bool(new))
        if entry.holds is False:  # give up what it added, or else ever more of the most sensitive layers
            layers.sort(key=lambda name: -picked.sensitivity.get(name, 0))
            self.held.update(new or layers[: 4**self.retreats])
            self.retreats += not new

    def _raced(self, origin: Origin, placement: Placement, *, cautious: bool, draw: int = 0) -> Entry:
        entry = Entry(origin, placement)
        try:
            entry = replace(entry, built=(built := self._built(origin, placement, draw)))
            # One engine's timings can differ by 2%, so the one that made it stand out may be luck, and is dropped.
            if _is_faster(built, self._leader.built):
                entry = replace(entry, built=(built := self.workshop.timed_again(built)))
            if _is_faster(built, self._leader.built):
                entry = self._judged(entry, built, cautious=cautious)
        except RooflineError as error:
            entry = replace(entry, failure=str(error))
        finally:  # after Ctrl-C too, so that the report has its time
            if entry.built or entry.failure:
                self.entries.append(entry)
        return entry

    def _judged(self, entry: Entry, built: Built, *, cautious: bool) -> Entry:
        """Layers that the search did not pass need its room for chance, or the certificate would often fail."""
        with self.workshop.running(built) as session:
            judgement = self.checker.pick(f"Checking engine {len(self.entries) + 1}", session)
        loss = judgement.outlook if cautious else min(judgement.outlook, judgement.accuracy.loss)
        return replace(entry, loss=judgement.accuracy.loss, holds=loss <= self.checker.judge.tolerance)

    def _next_rival(self, plans: Plans, corrections: Corrections) -> tuple[Origin, Placement] | None:
        """The plan by the corrected costs, and then by hopeful ones, if it is new and would win by them."""
        leading = plans.engine.layers(self._leader.placement)
        for optimism in (1.0, *_OPTIMISM):
            cost = corrections.cost(optimism)
            placement = plans.chosen_by(cost).without(self.held).placement
            would_win = cost.of_model(plans.engine.layers(placement)) * _NOISE < cost.of_model(leading)
            if would_win and not self._was_built(placement):
                return Origin.REPLAN if optimism == 1 else Origin.RIVAL, placement
        return None
