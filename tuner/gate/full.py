"""The full gate, for winners: repeats for races, then other seeds, poisons, values and shapes, then gradients."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count

import torch

from tuner.core.errors import TunerError, summary
from tuner.core.measurement import Measurement
from tuner.core.task import Key, Shape, key_of, text_of
from tuner.core.template import Template
from tuner.gate import operators
from tuner.gate.case import Call, Case
from tuner.gate.derived import Dependents
from tuner.gate.gradients import BackwardPass, Limit, with_other_layouts
from tuner.gate.poison import ROUNDS
from tuner.gate.reference import OUT_OF_MEMORY
from tuner.gate.variation import Variation
from tuner.runtime.lookup import may_serve

_MIN_REPEATS, _MAX_REPEATS = 8, 100
_REPEAT_SECONDS = {"cuda": 0.025, "cpu": 0.75}
# How often a failure is run again, to tell a race from a plain bug.
_RETRIES = 3
# NaN survives a multiply by zero, and a large value wins a maximum, which ignores NaN.
_UNUSED_NAN, _UNUSED_LARGE = Variation(unused=math.nan), Variation(unused=30000.0)
_TIES = [Variation(ties="zero rows"), Variation(ties="zeros"), Variation(ties="no zeros")]
_OTHER_POISONS = "other values in the guard bands and in unwritten memory"
_NARROW_VARY = "if such values cannot occur, narrow `vary=`"

Blame = Callable[[Case, Exception], Measurement | None]
Check = Callable[[Case, Call, int], Measurement]
Keep = Callable[[Hashable, Callable[[], Case]], Case]  # gives the case of that key, which it may have kept


def _keep_none(key: Hashable, build: Callable[[], Case]) -> Case:
    return build()


def full_gate(
    template: Template,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    call: Call,
    seed: int,
    neighbours: Sequence[Shape],
    allowed: Callable[[Shape], bool] = lambda shape: True,
    blame: Blame = lambda case, error: None,
    limit: Limit = nullcontext,
    check: Check = Case.check,
    keep: Keep = _keep_none,
    gradients: bool = True,
) -> Measurement:
    """The first failure, or `ok`.

    When a neighbour cannot be made, its dimensions are tried one at a time, wherever `allowed` holds. When the call
    raises at a neighbour, `blame` gives the failure, or None if no config could be expected to serve that shape.
    Each run of the template's backward pass, if it has one, lies inside `limit()`. `check` judges each run of
    the forward pass, and `keep` gives its cases, which are the same for every config. Without `gradients`, only the
    forward pass is judged.
    """
    gate = partial(_Gate, shape=shape, dtype=dtype, device=device, seed=seed, allowed=allowed)
    verdict = _first_failure(gate(template, call=call, blame=blame, check=check, keep=keep).verdicts(neighbours))
    if not verdict.ok or template.backward is None or not gradients:
        return verdict
    backward = BackwardPass(template, call, limit)
    try:
        if not backward.probe(Case(template, shape, dtype, device, seed)):
            return verdict
        # The forward pass works at the neighbours, so an error there is the backward's refusal, whatever the config.
        verdict = _gradient_gate(backward, partial(gate, call=backward, blame=lambda case, error: None), neighbours)
    except (*OUT_OF_MEMORY, OSError):
        raise
    except Exception as error:
        _raise_if_faulted(device)
        verdict = Measurement("crashed", summary(error))
    return _under("in the backward pass", verdict)


def _gradient_gate(
    backward: BackwardPass, gate_of: Callable[[Template], "_Gate"], neighbours: Sequence[Shape]
) -> Measurement:
    """The same steps on the gradients. Where they are wrong, the template's own `compare` may still accept them."""
    other_calls = {
        "with a gradient of the result that is not contiguous": backward.strided,
        "with only one argument that requires a gradient": backward.one_at_a_time,
    }

    def judge(template: Template) -> Measurement:
        gate = gate_of(template)
        layouts = (gate_of(each).verdicts_on({how: backward}) for how, each in with_other_layouts(template).items())
        return _first_failure(chain(gate.verdicts(neighbours), gate.verdicts_on(other_calls), *layouts))

    verdict = judge(backward.template())
    if verdict.status == "wrong" and (own := backward.with_own_compare()):
        verdict = judge(own)
    return replace(verdict, reason=verdict.reason and backward.reworded(verdict.reason))


def _first_failure(verdicts: Iterable[Measurement]) -> Measurement:
    return next((verdict for verdict in verdicts if not verdict.ok), Measurement("ok"))


def _raise_if_faulted(device: torch.device) -> None:
    """After a fault on the card, every wait for it raises."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Gate:
    def __init__(
        self,
        template: Template,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        call: Call,
        seed: int,
        allowed: Callable[[Shape], bool],
        blame: Blame,
        check: Check = Case.check,
        keep: Keep = _keep_none,
    ) -> None:
        self._allowed, self._blame, self._check_once, self._keep = allowed, blame, check, keep
        self._dependents: dict[Key, Dependents] = defaultdict(dict)  # by shape
        self._template, self._shape, self._dtype, self._device, self._call = template, shape, dtype, device, call
        self._first_seed, self._seeds = seed + 1, count(seed + 1)
        self._indices: dict[str, torch.Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._has_scores = self._ties_matter = self._may_skip_inputs = False
        self._unsuitable: set[Variation] = set()

    def verdicts(self, neighbours: Sequence[Shape]) -> Iterator[Measurement]:
        yield from self._repeated()
        for number, group in enumerate(self._variation_groups()):
            # Inputs that cannot be varied still get a fresh seed.
            yield self._varied(self._shape, group, number % ROUNDS) or self._reseeded(self._shape)
        yield self._varied(self._shape, [Variation(centred=True)], 0) or Measurement("ok")
        if self._ties_matter:
            yield next(filter(None, (self._special(self._shape, ties) for ties in _TIES)), Measurement("ok"))
        if self._may_skip_inputs and (verdict := self._special(self._shape, _UNUSED_NAN)):
            yield verdict
            yield self._special(self._shape, _UNUSED_LARGE) or verdict
        for number, near in enumerate(neighbours):
            verdict = self._neighbour(near, number == 0)
            if verdict is not None:
                yield verdict
                continue
            singles = [{**self._shape, name: near[name]} for name in near if near[name] != self._shape.get(name)]
            for single in filter(self._allowed, singles if len(singles) > 1 else ()):
                yield self._neighbour(single, number == 0) or Measurement("ok")

    def verdicts_on(self, calls: Mapping[str, Call]) -> Iterator[Measurement]:
        """On other calls that must give the same results, each under its description."""
        case = self._case(self._shape, seed=self._first_seed)
        for condition, call in calls.items():
            yield _under(condition, case.check(call))

    def _case(self, shape: Shape, variation: Variation | None = None, seed: int | None = None) -> Case:
        seed = next(self._seeds) if seed is None else seed
        arguments = self._dtype, self._device, seed, variation, self._dtypes, self._dependents[key_of(shape)]
        return self._keep((key_of(shape), seed, variation), partial(Case, self._template, shape, *arguments))

    def _check(self, case: Case, round_: int) -> Measurement:
        verdict = self._check_once(case, self._call, round_)
        if not verdict.ok and any(self._check_once(case, self._call, round_).ok for _ in range(_RETRIES)):
            return _flaky(verdict)
        return verdict

    def _repeated(self) -> Iterator[Measurement]:
        case = self._case(self._shape)
        yield self._check(case, 0)
        self._dtypes, self._has_scores, self._indices = case.dtypes, case.has_scores, case.indices
        # With no operators the reference is itself a kernel, as in a capture, and nothing is known of what it does.
        seen = case.operators
        self._ties_matter = bool(seen) and not operators.is_plain_product(seen)
        self._may_skip_inputs = bool(seen) and (case.has_gaps or not seen.isdisjoint(operators.SELECTS))
        deadline = time.monotonic() + _REPEAT_SECONDS.get(self._device.type, 0)
        for repeat in range(_MAX_REPEATS):
            if repeat >= _MIN_REPEATS and time.monotonic() > deadline:
                break
            yield _flaky(self._check_once(case, self._call, 0))
        for round_ in range(1, ROUNDS):
            yield _under(f"with {_OTHER_POISONS}", self._check(case, round_))

    def _variation_groups(self) -> list[list[Variation]]:
        """Variations from strongest to mildest. Each group's first that keeps the reference finite is used."""
        # Scores grow with the square of the inputs, and kernels may mask them with a large finite number.
        scales = (16, 4) if self._has_scores else (128, 8, 2)
        groups = [[Variation(scale=scale) for scale in scales], [Variation(scale=scale) for scale in (2**-8, 2**-3)]]
        groups += [self._offsets(1), self._offsets(-1)]
        if self._has_scores:  # only offsets of opposite signs make every score very negative
            groups.append([replace(variation, alternate=True) for variation in self._offsets(1)])
        return groups

    def _offsets(self, sign: int) -> list[Variation]:
        # exp overflows at 89. A shift of over 200 would round away all of bf16 data.
        far = 200 if self._dtype == torch.bfloat16 else 1000
        return [Variation(offset=sign * offset) for offset in ((16, 4) if self._has_scores else (far, 100, 8, 1))]

    def _reseeded(self, shape: Shape, round_: int = 0, seed: int | None = None) -> Measurement:
        """The verdict on other random inputs as `inputs` makes them, with the first poisons and then this round's."""
        case, condition = self._case(shape, seed=seed), "with other random inputs"
        fresh = [label for label, t in case.indices.items() if not torch.equal(t, self._indices.get(label, t))]
        condition += f", including fresh indices in {', '.join(fresh)}" if fresh else ""
        verdict = _under(condition, self._check(case, 0))
        if verdict.ok and round_:
            return _under(f"{condition} and {_OTHER_POISONS}", self._check(case, round_))
        return verdict

    def _varied(self, shape: Shape, group: list[Variation], round_: int) -> Measurement | None:
        """The verdict under the first usable variation. None if the reference or the host function refuses all."""
        for variation in group:
            if variation in self._unsuitable:
                continue
            seed = next(self._seeds)
            try:
                verdict = self._check(self._case(shape, variation, seed), round_)
            except (TunerError, ValueError, AssertionError):
                self._unsuitable.add(variation)
                continue
            # The seed and the poisons changed too, so the variation is to blame only if these pass without it.
            if not verdict.ok and not (unvaried := self._reseeded(shape, round_, seed)).ok:
                return unvaried
            return _under(str(variation), verdict, _NARROW_VARY)
        return None

    def _special(self, shape: Shape, variation: Variation, seed: int | None = None) -> Measurement | None:
        """The verdict with ties or filled unused elements in inputs that have passed, or None if they do not suit."""
        seed = self._first_seed if seed is None else seed
        try:
            verdict = self._check(self._case(shape, variation, seed), 0)
            if verdict.status == "wrong" and self._template.compare is not None:
                # `compare` may not allow for a tie going the other way, so the built-in check must object too.
                plain = replace(self._template, compare=None)
                if self._check_once(Case(plain, shape, self._dtype, self._device, seed, variation), self._call, 0).ok:
                    return Measurement("ok")
        except (TunerError, ValueError, AssertionError, *OUT_OF_MEMORY):
            return None
        return _under(str(variation), verdict, _NARROW_VARY)

    def _neighbour(self, shape: Shape, shifted: bool) -> Measurement | None:
        """The verdict at another shape. None if the template cannot make it, or the host function refuses it."""
        settable, case, seed = self._template.settable, None, next(self._seeds)
        try:
            asked = {name: value for name, value in shape.items() if settable is None or name in settable}
            case = self._case(asked, seed=seed)
            shape = case.shape
            if not (may_serve(self._shape, shape, self._template.exact) and self._allowed(shape)):
                return None
            verdict = next((v for round_ in range(ROUNDS) if not (v := self._check(case, round_)).ok), None)
        except (*OUT_OF_MEMORY, TimeoutError):
            raise
        except Exception as error:
            _raise_if_faulted(self._device)  # that is no refusal
            if case is None or (verdict := self._blame(case, error)) is None:
                return None
        del case
        if verdict is None and shifted:
            # Padding a maximum with zeros shows only where there is padding and all values are negative.
            verdict = self._varied(shape, self._offsets(-1), 0)
            if (verdict is None or verdict.ok) and self._may_skip_inputs:  # a ragged size may leave slots unused
                verdict = self._special(asked, _UNUSED_NAN, seed)
        advice = "the runtime would use this config there, so fix the kernel, or add a rule or `exact=`"
        if verdict is None or verdict.ok:
            return Measurement("ok")
        return _under(f"at the neighbouring shape {text_of(shape)}", replace(verdict, neighbour=shape), advice)


def _flaky(verdict: Measurement) -> Measurement:
    if verdict.ok:
        return verdict
    cause = "a race, or state kept between calls"
    return Measurement("flaky", f"the same inputs both passed and failed ({cause}): {verdict.reason}")


def _under(condition: str, verdict: Measurement, advice: str | None = None) -> Measurement:
    if verdict.ok:
        return verdict
    return replace(verdict, reason=f"{condition}: {verdict.reason}" + (f" ({advice})" if advice else ""))
