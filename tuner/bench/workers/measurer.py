"""Runs in the one worker that uses the card: gates configs, then times them."""

import errno
import math
import os
import statistics
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from tuner.backends import meta_device, triton_jit
from tuner.backends.launch_cache import cached_in_gate
from tuner.backends.occupancy import launches_of
from tuner.bench.cards import Card
from tuner.bench.deadline import COMPILE_LIMIT_S, deadline
from tuner.bench.description import BackwardCall
from tuner.bench.interface import BrokenTemplate, Race, Unmeasurable
from tuner.bench.timing.graph import NotCapturable
from tuner.bench.timing.probes import probes_for
from tuner.bench.timing.stopwatch import Stopwatch, Timings
from tuner.bench.timing.sustained import energy_counter
from tuner.bench.workers.backward_calls import backward_calls
from tuner.bench.workers.loading import load, users_code
from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, summary
from tuner.core.explanation import Launch
from tuner.core.goal import Goal
from tuner.core.measurement import Measurement
from tuner.core.space import serves
from tuner.core.task import Config, Shape, Task, key_of
from tuner.core.template import Template
from tuner.gate.bitwise import BitwiseCheck
from tuner.gate.case import Case
from tuner.gate.case_cache import CaseCache
from tuner.gate.full import Check, full_gate
from tuner.gate.reference import OUT_OF_MEMORY
from tuner.gate.tree import map_tensors
from tuner.workload.kernel_target import builtin_kernels

# On an H100 a trial's time is within about 3% of its time in the finals. One this far behind gets no repeats.
_CONTENDER = 1.08
_REPEATS = 2
_PROBE_ROUNDS = 4
_BASELINE_START = 10  # times the deadline of a run, for the first call of a baseline, which may have to compile
_CASES_SHARE_OF_MEMORY = 0.65  # one that does not fit is built again for each of its trials
_GATE_CASES_SHARE = 0.25  # the most of memory, within that share, for the full gate's cases of slow references
# A gain over a reference that is this many times slower says nothing of the kernel. A kernel counts as taking at least
# `_LEAST_US`, since a few eager operators take 20 times as long as the briefest launch.
_FAR_SLOWER, _LEAST_US = 20, 25.0

T = TypeVar("T")


class Measurer:
    def __init__(self, card: Card, timeout_s: float, seed: int) -> None:
        self._card, self._timeout_s, self._seed = card, timeout_s, seed
        self._on_card = card.index is not None
        self._device = torch.device(f"cuda:{card.index}" if self._on_card else "cpu")
        self._cases: OrderedDict[tuple[str, Task], Case] = OrderedDict()
        self._gate_cases = CaseCache()
        self._slow_s: dict[tuple[str, Task], float] = {}  # what a case took to build, where the reference is slow
        self._slowdowns: dict[tuple[str, Task], float] = {}  # of a reference that is the baseline
        self._best_us: dict[tuple[str, Task, Goal], float] = {}
        self._last_run_us = 0.0
        self._kernels = triton_jit.LoadedKernels(lambda: deadline(COMPILE_LIMIT_S))
        triton_jit.isolate_autotuners(partial(deadline, timeout_s) if self._on_card else None)
        torch.set_grad_enabled(False)
        with ThreadPoolExecutor() as beside:
            jobs = [beside.submit(meta_device.bring_back)]  # a reference may use torch.compile, which needs them
            if self._on_card:
                jobs.append(beside.submit(triton_jit.load_driver))
                torch.cuda.set_device(self._device)
            self._stopwatch = Stopwatch(card, timeout_s)
            self._probes = probes_for(card)
        for job in jobs:
            job.result()

    def start(self) -> str | None:
        """Returns once the card is set up, with what is wrong with it."""
        return self._stopwatch.time([], lambda: None, 1)[1] if self._on_card else None

    def warm_up(self, target: str) -> None:
        with suppress(Exception):  # its first case meets the same error, and reports it
            load(target)

    def ceilings(self) -> dict[str, float]:
        return self._stopwatch.ceilings

    @cached_property
    def _counts_energy(self) -> bool:
        return energy_counter(self._card) is not None

    def prepare(self, target: str, task: Task) -> float:
        """Builds the inputs and expected results before any trial, so that a crash here is not blamed on a config.

        Returns the seconds that this took if the reference is slow, and else 0.
        """
        self._case(target, task)
        return self._slow_s.get((target, task), 0.0)

    def trial(self, target: str, task: Task, config: Config, binaries: Sequence[str], goal: Goal) -> Measurement:
        if goal.objective == "energy" and not self._counts_energy:
            raise TunerError(
                f"--objective energy needs NVML's energy counter, and {self._card.gpu.name} gives none here"
            )
        case = self._case(target, task)
        return self._or_failure(partial(self._gate_and_time, target, task, case, config, binaries, goal))

    def _gate_and_time(
        self, target: str, task: Task, case: Case, config: Config, binaries: Sequence[str], goal: Goal
    ) -> Measurement:
        verdict = self._check_for(target, task, config, goal)(case, self._guarded_call(target, config), 0)
        if not verdict.ok:
            return verdict
        timings, complaint, best_us = [self._last_run_us], None, self._best_us.get((target, task, goal), math.inf)
        if self._on_card:
            screen = partial(self._screen, target, task, case, config, goal)
            timings, complaint = screen(1)
            if timings[0] < _CONTENDER * best_us:
                more, complaint = screen(_REPEATS)
                timings += more
        latency = statistics.median(timings)
        self._best_us[target, task, goal] = min(best_us, latency)
        registers, spills = self._kernels.registers_and_spills(binaries)
        timed = replace(verdict, latency_us=round(latency, 3), samples=len(timings), doubtful=complaint is not None)
        return replace(timed, registers=registers, spills=spills)

    def _screen(
        self, target: str, task: Task, case: Case, config: Config, goal: Goal, rounds: int
    ) -> tuple[list[float], str | None]:
        """A trial's timings, and what was wrong with the card."""
        if goal.timing == "sustained":
            self._stopwatch.cool_down()
        try:
            timed = self._time(_brief(goal), case, [self._bare_call(target, case, config)], rounds)
        except NotCapturable as error:
            if config == load(target).template.default_for(task.shape, getattr(torch, task.dtype), self._card.gpu):
                raise Unmeasurable(f"with its default config, {error}") from None
            raise
        return timed.us[0], timed.complaint

    def _time(self, regime: str, case: Case, calls: Sequence[Callable[[], object]], rounds: int) -> Timings:
        restore = case.restore if regime == "cold" or case.updates_inputs else None
        return self._stopwatch.time_in(regime, calls, restore, rounds)

    def race(
        self, target: str, task: Task, configs: Sequence[Config], rounds: int, baseline: bool, goal: Goal
    ) -> Race | Measurement:
        """The timings, or the failure of one of the calls."""
        case = self._case(target, task)
        calls = [self._bare_call(target, case, config) for config in configs]
        template = load(target).template
        wanted = baseline and not self._too_slow(target, task)
        rival, failure = self._baseline_call(template, case, goal) if wanted else (None, None)
        probes = self._probes if baseline else {}

        def run() -> Race:
            if self._on_card:  # a replaced process has yet to load the binaries
                self._stopwatch.time(calls, case.restore, 1)
            if rival and calls and not template.baseline and (target, task) not in self._slowdowns:
                self._slowdowns[target, task] = self._slowdown(rival, calls, case)
            error = failure or (self._too_slow(target, task) if baseline else None)
            other = None if error else rival
            # Probes show the machine's own speed. A card's is steady, so there a few timings before the race do.
            apart = self._on_card and bool(probes)
            brief = self._stopwatch.time_in(_brief(goal), [*probes.values()], None, _PROBE_ROUNDS).us if apart else []
            entrants = [*calls, *([] if apart else probes.values()), *([other] if other else [])]
            timed = self._time(goal.timing, case, entrants, rounds)
            timings, theirs = timed.us[: len(calls)], timed.us[-1] if other else []
            ceilings = self._stopwatch.ceilings
            return replace(
                Race(timings, {}, theirs, case.traffic_bytes, timed.complaint, ceilings, baseline_error=error),
                joules=dict(zip(map(key_of, configs), timed.joules, strict=False)),
                baseline_joules=timed.joules[-1] if other else [],
                baseline_name=self._baseline_name(template),
                probes=dict(zip(probes, brief or timed.us[len(calls) :], strict=False)),
                launches={key_of(c): self._launches(case, call) for c, call in zip(configs, calls, strict=True)},
            )

        return self._or_failure(run)

    def _slowdown(self, reference: Callable[[], object], calls: Sequence[Callable[[], object]], case: Case) -> float:
        """How many times slower it is than the fastest call. One slow timing may be chance, so it takes two."""
        least = math.inf
        for _ in range(2):
            (*ours, theirs), _ = self._stopwatch.time([*calls, reference], case.restore, 1)
            least = min(least, theirs[0] / max(min(ours)[0], _LEAST_US))
            if least <= _FAR_SLOWER:
                break
        return least

    def _too_slow(self, target: str, task: Task) -> str | None:
        """Why the reference does not race, if it has been found far slower."""
        if self._slowdowns.get((target, task), 0.0) <= _FAR_SLOWER:
            return None
        return f"`reference` is over {_FAR_SLOWER} times slower than the kernel, so it is not raced; give a `baseline=`"

    def _baseline_name(self, template: Template) -> str:
        if template.baseline_name and not self._on_card and template.identity in builtin_kernels().values():
            return "torch"  # the built-in kernels name a GPU library, which torch does not call on the CPU
        return template.baseline_name or ("the baseline" if template.baseline else "the reference")

    def _launches(self, case: Case, call: Callable[[], object]) -> list[Launch]:
        if not self._on_card:
            return []
        with deadline(self._timeout_s):
            case.restore()
            launches = launches_of(call)
            torch.cuda.synchronize()
        return launches

    def check(
        self, target: str, task: Task, config: Config, neighbours: Sequence[Shape], goal: Goal, gradients: bool = True
    ) -> Measurement:
        cached = load(target).template.cache_launches
        gate = partial(self._full_gate, target, task, config, neighbours, goal, gradients)
        verdict = gate(cached)
        if cached and not verdict.ok and gate(cached=False).ok:
            # No hash covers that option, so a later search must check again.
            return replace(verdict, reason=f"{verdict.reason} (it passed without `cache_launches`)", doubtful=True)
        return verdict

    def _full_gate(
        self,
        target: str,
        task: Task,
        config: Config,
        neighbours: Sequence[Shape],
        goal: Goal,
        gradients: bool,
        cached: bool,
    ) -> Measurement:
        template, dtype = load(target).template, getattr(torch, task.dtype)
        call = self._guarded_call(target, config, cached)
        allowed = partial(serves, template.space, config, task.dtype, self._card.gpu)
        blame = partial(self._blame_unless_default_fails, target, dtype)
        arguments = template, task.shape, dtype, self._device, call, self._seed, neighbours, allowed, blame
        check = self._check_for(target, task, config, goal)
        limit = partial(deadline, self._timeout_s)
        gate = partial(full_gate, *arguments, limit=limit, check=check, gradients=gradients)
        if (target, task) in self._slow_s:
            gate = partial(gate, keep=lambda key, build: self._gate_cases.get((target, task, key), build))
        return self._or_failure(lambda: self._freeing_memory(gate))

    def _check_for(self, target: str, task: Task, config: Config, goal: Goal) -> Check:
        """What judges one run of the config."""
        if not goal.bitwise:
            return Case.check
        template, dtype, gpu = load(target).template, getattr(torch, task.dtype), self._card.gpu
        default = template.default_for(task.shape, dtype, gpu)

        def default_at(case: Case) -> Callable[..., Any]:
            """The task's default, or that of a neighbouring shape which the rules keep it from."""
            allowed = serves(template.space, default, task.dtype, gpu, case.shape)
            call = self._guarded_call(target, default if allowed else template.default_for(case.shape, dtype, gpu))
            return partial(self._as_standard, call)

        return BitwiseCheck(template, default_at, config == default)

    def _as_standard(self, default: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the default for its results. Neither its time nor its error is the config's."""
        own_us = self._last_run_us
        try:
            return default(*args, **kwargs)
        except (OSError, *OUT_OF_MEMORY):
            raise
        except Exception as error:
            self._exit_if_context_broken(error)
            raise Unmeasurable(f"--bitwise needs the default's results, and it fails: {summary(error)}") from None
        finally:
            self._last_run_us = own_us

    def backward_calls(self, target: str, task: Task) -> list[BackwardCall] | Measurement:
        """The templates that the backward pass calls after this forward one, or why it cannot run."""
        return self._or_failure(lambda: backward_calls(target, self._case(target, task), self._timeout_s))

    def _blame_unless_default_fails(
        self, target: str, dtype: torch.dtype, case: Case, error: Exception
    ) -> Measurement | None:
        """An error at a neighbouring shape counts against the config only if the default works there."""
        template = load(target).template
        try:
            default = template.default_for(case.shape, dtype, self._card.gpu)
            works = serves(template.space, default, dtype_name(dtype), self._card.gpu, case.shape)
            works = works and case.check(self._guarded_call(target, default)).ok
        except Exception:
            return None
        return Measurement(triton_jit.status_of(error), summary(error)) if works else None

    def _case(self, target: str, task: Task) -> Case:
        key, template = (target, task), load(target).template
        if key not in self._cases:
            dtype, start = getattr(torch, task.dtype), time.monotonic()
            self._cases[key] = self._freeing_memory(
                partial(Case, template, task.shape, dtype, self._device, self._seed)
            )
            if self._cases[key].is_slow:
                self._slow_s[key] = time.monotonic() - start
            self._trim_cases()
        self._cases.move_to_end(key)
        return self._cases[key]

    def _trim_cases(self) -> None:
        """The trials' cases come first, and the full gate's get what is left."""
        memory = self._card.memory_bytes
        while True:
            left = _CASES_SHARE_OF_MEMORY * memory - sum(case.nbytes for case in self._cases.values())
            if left >= 0 or len(self._cases) == 1:
                break
            self._cases.popitem(last=False)
        self._gate_cases.resize(min(left, _GATE_CASES_SHARE * memory))

    def _freeing_memory(self, work: Callable[[], T]) -> T:
        """If it runs out of memory, drops the cached cases and runs it again."""
        for _ in range(2):
            try:
                return work()
            except OUT_OF_MEMORY:
                self._cases.clear()
                self._gate_cases.resize(0)
        raise Unmeasurable(
            f"too large: its inputs and reference do not fit in the free memory of {self._card.gpu.name}"
        )

    def _bare_call(self, target: str, case: Case, config: Config) -> Callable[[], object]:
        function, (args, kwargs) = load(target).template.function, case.arguments
        return lambda: function(*args, **kwargs, config=dict(config))

    def _guarded_call(self, target: str, config: Config, cached: bool = False) -> Callable[..., Any]:
        function = load(target).template.function
        function = cached_in_gate(function) if cached else function

        def call(*args: Any, **kwargs: Any) -> Any:
            with deadline(self._timeout_s):
                start = time.perf_counter()
                result = function(*args, **kwargs, config=dict(config))
                self._last_run_us = (time.perf_counter() - start) * 1e6
                if self._on_card:
                    torch.cuda.synchronize()
            return result

        return call

    def _baseline_call(
        self, template: Template, case: Case, goal: Goal
    ) -> tuple[Callable[[], object] | None, str | None]:
        """The baseline as a call that has run once, or else why there is none."""
        function, (args, kwargs) = template.baseline or template.reference, case.arguments
        doing = "the baseline failed" if template.baseline else "no `baseline=` is given, and timing `reference` failed"

        def with_autograd() -> object:
            # Fresh leaves, or each call's gradients would be added to those of the call before.
            own = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), (args, kwargs))
            with torch.enable_grad():
                return function(*own[0], **own[1])

        # Autograd only where it is needed: with it, a forward pass may do extra work for a backward one.
        for call in (partial(function, *args, **kwargs), with_autograd):
            try:
                with users_code(doing), deadline(_BASELINE_START * self._timeout_s):
                    case.restore()
                    call()
                    if self._on_card:
                        torch.cuda.synchronize()
                    if goal.timing != "cold":  # one that no graph can hold must not fail the race
                        self._time(_brief(goal), case, [call], 1)
                return call, None
            except TunerError as error:
                self._exit_if_context_broken(error)
                reason = str(error)
        return None, reason

    def _or_failure(self, work: Callable[[], T]) -> T | Measurement:
        """Reports any exception as a failure of the config, unless the template or the disk is at fault."""
        try:
            return work()
        except Unmeasurable:
            raise
        except triton_jit.AutotunerConflict as conflict:
            raise BrokenTemplate(str(conflict)) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise TunerError(f"cannot write compiled kernels: {error}") from None
            self._exit_if_context_broken(error)
            if isinstance(error, NotCapturable):
                return Measurement("crashed", str(error))
            if isinstance(error, OUT_OF_MEMORY):
                return Measurement("out_of_resources", summary(error, 10_000)[:160], doubtful=True)
            return Measurement(triton_jit.status_of(error), summary(error))

    def _exit_if_context_broken(self, error: Exception) -> None:
        """After a fault, every later call on this CUDA context would fail too."""
        try:
            if self._on_card:
                with deadline(self._timeout_s):
                    torch.cuda.synchronize()
        except RuntimeError:
            print(str(error).partition("\n")[0], file=sys.stderr, flush=True)
            os._exit(1)


def _brief(goal: Goal) -> str:
    """The regime of trials. Sustained load takes too long for them, and `warm` is the same replay in a burst."""
    return "warm" if goal.timing == "sustained" else goal.timing
