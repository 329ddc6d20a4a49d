"""What differs between two sets of results, shape by shape, and whether that is beyond noise."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from tuner.core.errors import TunerError
from tuner.core.result import Result
from tuner.core.task import Key, Task, Value, key_of
from tuner.export.noise import beyond_noise
from tuner.export.sides import Side
from tuner.export.wording import reading_order

# Either way, for a time that came with no interval: one timing is usually within 7% of another.
_ASSUMED_SPREAD = 0.035

Verdict = Literal["faster", "slower", "same", "untimed", "fixed", "broken", "failed", "added", "removed"]


@dataclass(frozen=True)
class Change:
    """From A to B."""

    kernel: str
    gpu: str | None  # where a side holds several
    a: Result | None
    b: Result | None

    @property
    def either(self) -> Result:
        result = self.b or self.a
        assert result
        return result

    @property
    def speedup(self) -> float | None:
        before, after = (result and result.latency_us for result in (self.a, self.b))
        return before / after if before and after else None

    @property
    def parameters(self) -> dict[str, tuple[Value, Value]]:
        """Those that differ."""
        if not (self.a and self.b and (old := self.a.config) and (new := self.b.config)):
            return {}
        return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}

    @property
    def noise_is_assumed(self) -> bool:
        return bool(self.speedup) and any(
            result and "latency_us" not in result.intervals for result in (self.a, self.b)
        )

    @property
    def verdict(self) -> Verdict:
        a, b = self.a, self.b
        if a is None or b is None:
            return "added" if b else "removed"
        if "failed" in (a.status, b.status):
            return "fixed" if b.status == "ok" else "broken" if a.status == "ok" else "failed"
        if not (a.latency_us and b.latency_us):
            return "untimed"
        old, new = (a.latency_us, _span(a, a.latency_us)), (b.latency_us, _span(b, b.latency_us))
        return "faster" if beyond_noise(*old, *new) else "slower" if beyond_noise(*new, *old) else "same"

    def to_json(self) -> dict[str, Any]:
        task = self.either.task
        sides = {
            name: result
            and {key: getattr(result, key) for key in ("status", "config", "latency_us", "warning")}
            | {"gpu": result.task.gpu, "interval_us": result.intervals.get("latency_us")}
            for name, result in (("a", self.a), ("b", self.b))
        }
        found = {"speedup": self.speedup, "verdict": self.verdict, "noise_assumed": self.noise_is_assumed}
        return {
            "kernel": self.kernel,
            "dtype": task.dtype,
            "shape": task.shape,
            **sides,
            "changed": self.parameters,
        } | found


def changes(a: Side, b: Side) -> list[Change]:
    """Sorted by kernel, GPU, dtype and shape. Where a side holds several GPUs, each is compared with itself."""
    # Templates that share a name go by `module:name`. One on each side is a template that has moved.
    named = [Counter(kernel for kernel, _ in {(r.task.kernel, t) for t, r in side.results}) for side in (a, b)]
    shared = {kernel for counts in named for kernel, count in counts.items() if count > 1}
    by_gpu = any(side.gpus[1:] for side in (a, b))

    def place(template: str | None, task: Task) -> tuple[str, str | None, str, Key]:
        name = template if template and task.kernel in shared else task.kernel
        return name, task.gpu if by_gpu else None, task.dtype, key_of(task.shape)

    old, new = ({place(template, result.task): result for template, result in side.results} for side in (a, b))
    if not named[0].keys() & named[1].keys():
        held = [", ".join(sorted(counts)) or "nothing" for counts in named]
        raise TunerError(f"there is no kernel to compare: {a.name} has {held[0]}, and {b.name} has {held[1]}")
    found = [Change(*key[:2], old.get(key), new.get(key)) for key in old | new]
    return sorted(found, key=lambda change: (change.kernel, change.gpu or "", reading_order(change.either.task)))


def _span(result: Result, latency: float) -> tuple[float, float]:
    return result.intervals.get("latency_us", (latency * (1 - _ASSUMED_SPREAD), latency * (1 + _ASSUMED_SPREAD)))
