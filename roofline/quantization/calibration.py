"""What calibrating a model finds, which is also what its cache holds."""

from dataclasses import dataclass, field, replace

from roofline.terms import DType

BY_EFFECT = "sensitivity"  # the method that sets each limit by its effect on the outputs
METHODS = (BY_EFFECT, "minmax", "entropy", "percentile")
CACHE_FORMAT = 1
REPAIRED_FORMAT = 3  # a release must refuse a cache whose repairs it does not know
HUGE = 3.4e38  # stands for infinity, which JSON lacks


@dataclass(frozen=True, kw_only=True)
class Repairs:
    """All that it takes to change the weights again, with no samples."""

    factors: dict[str, list[float]] = field(default_factory=dict)  # that divide each stream's channels
    shifts: bool = False  # whether Relus are shifted, wherever the plan allows it
    moves: dict[str, bytes] = field(default_factory=dict)  # of each product's weights, from their nearest steps
    # The user's own graph's, where the repairs make them differ.
    own_limits: dict[str, float] = field(default_factory=dict)
    own_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    losses: tuple[float, float] | None = None  # of the fastest plan, without the repairs and with them


@dataclass(frozen=True, kw_only=True)
class Calibration:
    format: int = CACHE_FORMAT
    model: str  # a digest of its graph and weights; empty unless this is one of our cache files
    method: str
    limits: dict[str, float]  # where INT8 clips each tensor
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # every float tensor's lowest and highest
    # The layers that the accuracy check moved back to FP16, so that a rebuild with no samples does so too.
    moved_back: tuple[str, ...] = ()
    checked: tuple[str, ...] | None = None  # the layers that it passed in INT8; the first release kept none
    samples: str = ""  # a digest of those that calibrated; the first release kept none
    percentile: float | None = None  # for that method
    repairs: Repairs = field(default_factory=Repairs)  # `limits` and `ranges` are those of the repaired model
    sensitivity: dict[str, float] = field(default_factory=dict)  # each node's estimated loss, up to one factor
    dtype: DType = DType.INT8  # that its limits, repairs and checks are for
    measured: bool = False  # a GPU chose the `checked` layers, so the forecast must not choose again

    @property
    def is_repaired(self) -> bool:
        return bool(self.repairs.factors or self.repairs.shifts or self.repairs.moves)

    def unrepaired(self) -> "Calibration":
        """Of the user's own graph."""
        own = self.repairs
        return replace(
            self, limits=own.own_limits or self.limits, ranges=own.own_ranges or self.ranges, repairs=Repairs()
        )

    def all_limits(self) -> dict[str, float]:
        """A tensor that has no limit gets its whole range."""
        return {name: max(-low, high) for name, (low, high) in self.ranges.items()} | self.limits
