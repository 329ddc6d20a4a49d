"""What a search found for one task, and the conditions that it holds under."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from tuner.core.choice import Choice, Sample, held_out_loss
from tuner.core.dtypes import ITEMSIZE
from tuner.core.explanation import Contender, Edge, Roofline
from tuner.core.goal import Goal
from tuner.core.measurement import Status
from tuner.core.stats import average, interval
from tuner.core.task import Config, Shape, Task

FORMAT = 1
USUAL_COMPILER_OPTIONS = "enable_fp_fusion=true"  # those of the records that name none
_AT_LIMIT = 0.95  # of the speed that the ceilings allow
_MOST_SHARE = 1.25  # a call that seems to pass a ceiling by more does less work than was counted, as a gather does


@dataclass(frozen=True)
class Origin:
    """The template, software and card behind a set of trials."""

    template: str  # `module:name`; tells apart templates that share a name
    file: str  # the template's file on the machine that searched
    source: str  # hash of the host function and of the code and data that it reaches
    harness: str  # hash of `inputs`, `reference` and `compare`, and of the versions of nvcc and CUTLASS if it uses them
    arch: str
    timing: str  # cold | warm | sustained | interpreter | replay
    triton: str
    torch: str
    driver: str
    compiler_options: str = USUAL_COMPILER_OPTIONS  # Triton's defaults that change a binary, as NAME=VALUE,...
    reference: str = ""  # hash of `inputs`, `reference` and `compare` alone; empty in the oldest records
    older_hashes: tuple[str, ...] = ()  # this template's `source` and `harness` as the oldest records hold them
    objective: str = "time"
    bitwise: bool = False

    @property
    def goal(self) -> Goal:
        return Goal.recorded(self.timing, self.objective, self.bitwise)


@dataclass(frozen=True)
class Rejection:
    config: Config
    status: Status
    reason: str


@dataclass(frozen=True)
class Result:
    task: Task
    status: Literal["ok", "failed"]
    config: Config | None = None
    latency_us: float | None = None
    default_us: float | None = None
    baseline_us: float | None = None
    timing: str | None = None
    trials: int = 0
    reused: int = 0
    rejected: list[Rejection] = field(default_factory=list)
    reason: str | None = None  # why a failed result has no winner
    warning: str | None = None  # why its timings are in doubt
    # 95% intervals of the averages, under the keys `latency_us`, `default_us` and `baseline_us`.
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    flops: float | None = None  # of one call
    traffic_bytes: int | None = None  # the least that one call must read and write
    # What the card reached in this search: `tflops` in a large float16 cuBLAS product, `gbps` in a large copy.
    ceilings: dict[str, float] = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)  # (trial number, latency) of each new best
    baseline_error: str | None = None  # why there is no `baseline_us`
    baseline_name: str | None = None  # such as `cuBLAS` or `the reference`
    probes_us: dict[str, float] = field(default_factory=dict)  # of fixed calls that were timed with the race
    contenders: list[Contender] = field(default_factory=list)  # the winner first
    edges: list[Edge] = field(default_factory=list)
    backward: list[str] = field(default_factory=list)  # the templates that its backward pass calls, as `module:name`
    # Joules for each call, under `sustained`. The winner's has an interval too.
    energy_j: float | None = None
    default_energy_j: float | None = None
    baseline_energy_j: float | None = None
    objective: str = "time"
    bitwise: bool = False
    weight: float | None = None  # as it was asked for; None counts as 1
    # The result of a range has these in place of a config and its times.
    choice: Choice | None = None
    samples: list[Sample] = field(default_factory=list)

    def __post_init__(self) -> None:
        shares = [replace(each, ceiling_share=self._share_at(each.latency_us)) for each in self.contenders]
        object.__setattr__(self, "contenders", shares)

    @property
    def goal(self) -> Goal:
        return Goal.recorded(self.timing, self.objective, self.bitwise)

    @property
    def cost_key(self) -> str:
        """The name of the figure that the winner was chosen by."""
        return "energy_j" if self.objective == "energy" else "latency_us"

    @property
    def cost(self) -> float | None:
        return self.energy_j if self.objective == "energy" else self.latency_us

    def for_goal(self, goal: Goal) -> "Result":
        """Labelled as a result of that goal."""
        timing = self.timing if goal.timing == "cold" else goal.timing
        return replace(self, timing=timing, objective=goal.objective, bitwise=goal.bitwise)

    @property
    def kernel(self) -> str:
        return self.task.kernel

    @property
    def gpu(self) -> str:
        return self.task.gpu

    @property
    def dtype(self) -> str:
        return self.task.dtype

    @property
    def shape(self) -> Shape:
        return self.task.shape

    @property
    def loss(self) -> float | None:
        """How much longer a range's choice takes than the fastest config, at held-out shapes: 0.01 is 1%."""
        return held_out_loss(self.samples)["loss"]  # type: ignore[no-any-return]

    @property
    def baseline_label(self) -> str:
        return self.baseline_name or "the baseline"

    @property
    def bound(self) -> str | None:
        """The ceiling that the call is nearer to: `compute` or `memory`."""
        return self._roofline and self._roofline.bound

    @property
    def ceiling_share(self) -> float | None:
        """The winner's speed, as a share of that ceiling."""
        return self._share_at(self.latency_us)

    @property
    def at_limit(self) -> bool:
        """Whether the winner takes hardly longer than its work at the ceiling and an empty kernel together."""
        if not (self._roofline and self.latency_us) or self.warning:
            return False
        return self._roofline.least_us + self.probes_us.get("empty", 0.0) >= _AT_LIMIT * self.latency_us

    def _share_at(self, latency_us: float | None) -> float | None:
        """The share of the ceiling that a config with this time reaches."""
        roofline = self._roofline
        return round(roofline.least_us / latency_us, 4) if roofline and latency_us else None

    @property
    def _roofline(self) -> Roofline | None:
        tflops, gbps, found = self.ceilings.get("tflops"), self.ceilings.get("gbps"), []
        if self.flops and tflops:  # tensor cores are twice as fast in 8 bits as in float16
            found.append(Roofline(self.flops / (tflops * (2e6 if ITEMSIZE.get(self.dtype) == 1 else 1e6)), "compute"))
        if self.traffic_bytes and gbps and self.goal.timing == "cold":
            found.append(Roofline(self.traffic_bytes / (gbps * 1e3), "memory"))
        return max((each for each in found if each.least_us <= _MOST_SHARE * (self.latency_us or 0)), default=None)

    def to_json(self) -> dict[str, Any]:
        task = {name: getattr(self.task, name) for name in ("kernel", "gpu", "dtype", "shape")}
        own = {name: value for name, value in vars(self).items() if name not in ("task", "choice", "samples")}
        if self.choice:
            own |= {"choice": vars(self.choice), "samples": list(map(vars, self.samples))} | held_out_loss(self.samples)
        why = {name: getattr(self, name) for name in ("bound", "ceiling_share", "at_limit")}
        why["contenders"] = list(map(asdict, self.contenders))
        why["edges"] = list(map(asdict, self.edges))
        return task | own | why | {"rejected": [vars(rejection) for rejection in self.rejected]}


def baseline_of(results: Sequence[Result]) -> str:
    """One name for the baseline of all these, which are results of one template."""
    names = {result.baseline_name for result in results if result.baseline_us and result.baseline_name}
    return names.pop() if len(names) == 1 else "the baseline"


def time_fields(
    ours: Sequence[float], default: Sequence[float], baseline: Sequence[float], timing: str
) -> tuple[dict[str, Any], dict[str, tuple[float, float]]]:
    """These series of microseconds as a result's averages and intervals. A single timing has no interval."""
    named = {"latency_us": ours, "default_us": default, "baseline_us": baseline}
    spans = {name: interval(own, timing) for name, own in named.items() if len(own) > 1}
    averages = {name: round(average(own, timing), 3) for name, own in named.items() if own}
    return averages, {name: (round(low, 3), round(high, 3)) for name, (low, high) in spans.items()}


def energy_fields(
    ours: Sequence[float], default: Sequence[float], baseline: Sequence[float]
) -> tuple[dict[str, Any], dict[str, tuple[float, float]]]:
    """These series of joules as a result's means and intervals. Only sustained load has any."""
    named = {"energy_j": ours, "default_energy_j": default, "baseline_energy_j": baseline}
    series = {name: own for name, own in named.items() if own}
    spans = {name: interval(own, "sustained") for name, own in series.items()}
    means = {name: _significant(average(own, "sustained")) for name, own in series.items()}
    return means, {name: (_significant(low), _significant(high)) for name, (low, high) in spans.items()}


def _significant(joules: float) -> float:
    return float(f"{joules:.5g}")
