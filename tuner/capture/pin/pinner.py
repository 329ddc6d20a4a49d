"""Runs in the pinned program: launches each tuned shape with its winner, and others from the nearest tuned one."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run, hide_from_dynamo, offer_launches, thread
from tuner.backends.torch_objects import versions
from tuner.capture.event_log import EventLog
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.definition import Definition
from tuner.capture.host.entry import notice_launch, release
from tuner.capture.host.overrides import Overridden
from tuner.capture.launcher import changed_tiles
from tuner.capture.pin.files import Pins, pin_files, sources_by_family
from tuner.capture.pin.nearby import Pin, nearest_first
from tuner.capture.pin.report import AUTHORS, NO_GAIN, WINNER
from tuner.capture.site import ANY_SEED, ID, NOT_TUNED, Site, Untunable
from tuner.capture.triton_sites import site_of
from tuner.core.errors import summary
from tuner.core.gpu import INTERPRETER
from tuner.core.task import Config, Shape, text_of
from tuner.formats.capture import INDUCTOR, LAUNCH_OPTIONS, shape_text
from tuner.runtime.device import gpu_of

# A service that sees a new length with each request must not grow for ever.
_MAX_REMEMBERED = 4096
_MAX_NAMED = 256  # missed shapes of each kernel

_Counter = Callable[..., int]  # gives an outcome's place in the event log


class _Decision(NamedTuple):
    counter: int
    route: Route | None  # None runs it as the author would


_Settle = Callable[[_Decision], None]  # replaces the decision for the later calls of a shape


class Pinner:
    skips_hooks = True  # a function that gains nothing gets its own code back, and Inductor's launches take shortcuts

    def __init__(
        self, session: Path, folders: list[str], exact: bool = False, misses: dict[str, Any] | None = None
    ) -> None:
        """`misses` holds the arguments of a recorder for the launches that have no pin of their own."""
        self._log, self._exact, self._recorder = EventLog(session), exact, None
        if misses:
            recorder = import_module("tuner.capture.record.recorder").Recorder
            self._recorder = recorder(**misses | {"session": Path(misses["session"])})
        self._files = cache(partial(pin_files, [*map(Path, folders)]))  # many of Inductor's kernels share a name
        self._pins = cache(lambda name, source, gpu: Pins(self._files(gpu, name), source))
        self._counter = cache(self._log.add)  # equal outcomes share one
        # These go by a kernel's source.
        self._released: dict[str, int] = {}  # the counter of its host function, which runs as written
        self._callers: dict[str, Pin] = {}  # the nearest pin that launches it, of a host function that has missed
        self._untimed: set[str] = set()  # a pinned call has launched it, and it has no autotuner
        self._any_seed: set[str] = set()  # it has a pin for any seed, so a new seed needs no new decision
        self._named: dict[str, set[str]] = defaultdict(set)

    def serve(self, site: Site | CallSite, id: str, pinned: Route, authors: Route) -> Route:
        """The route of a shape that has a pin. A subclass may also run the author's config, to compare the two."""
        return pinned

    def route(self, site: Site) -> Route:
        site.repeats = True
        counts, key, run, callers = self._log.counts, site.key, site.run, self._callers
        decided: dict[Hashable, _Decision] = {}
        always: _Decision | None = None  # for a kernel with no pins, no key is computed
        has_shortcuts = site.module == INDUCTOR and self.skips_hooks and not self._recorder

        def launch(args: Args, kwargs: Kwargs) -> Any:
            nonlocal always, key
            try:
                if (found := always) is None or (callers and site.tunes and site.source in callers):
                    found = decided.get(key(args, kwargs))
                if found is None:
                    if len(decided) >= _MAX_REMEMBERED:
                        decided.clear()
                    found, for_all = self._decide(site, args, kwargs)
                    if for_all:
                        always = found
                    else:
                        key = site.seedless_key if site.source in self._any_seed else site.key
                        decided[key(args, kwargs)] = found
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return run(*args, **kwargs)
            counts[found[0]] += 1
            result = found[1](args, kwargs) if found[1] else run(*args, **kwargs)
            if has_shortcuts:
                site.add_shortcut(counts, *found, args, found is always)
            return result

        return launch

    def _decide(self, site: Site, args: Args, kwargs: Kwargs) -> tuple[_Decision, bool]:
        """Also says whether the decision holds for every shape."""
        notice_launch()
        gpu = (INTERPRETER if site.interpreted else gpu_of(site.leading_tensor(args, kwargs))).name
        if site.module == INDUCTOR and not self._pins(site.name, site.source, gpu).were_searched:
            site.adopt(sources_by_family(self._files(gpu, site.name)), args, kwargs)
        counter = partial(self._counter, kernel=site.name, source=site.source, gpu=gpu)
        if (pins := self._pins(site.name, site.source, gpu)).configs:
            return self._decide_shape(site, pins, counter, args, kwargs), False
        if site.source in self._released:
            return _Decision(self._released[site.source], None), True
        if site.tunes and (caller := self._callers.get(site.source)):
            config = next(iter(caller.nearby.authors), caller.entry.config)
            route = site.authors([], _values_for(site, config), args, kwargs)
            outcome = self._miss(site, NOT_TUNED, site.shape(args, kwargs), AUTHORS, caller)
            return _Decision(counter(**outcome), self._recorded(site, route)), False
        return _Decision(counter(miss=self._why_none(site, gpu)), self._recorded(site, None)), True

    def _decide_shape(self, site: Site, pins: Pins, counter: _Counter, args: Args, kwargs: Kwargs) -> _Decision:
        shape = site.shape(args, kwargs)
        id = str(shape[ID])
        if ANY_SEED in shape.values() and any(ANY_SEED in pin.entry.shape.values() for pin in pins.by_id.values()):
            self._any_seed.add(site.source)
        if id not in pins.configs:
            id = site.seeded_id(args, kwargs) or id
        try:
            id = site.find_pin(pins.configs, id, args, kwargs)
        except Untunable as reason:
            route, served, near = self._from_nearest(site, pins, shape, args, kwargs)
            return _Decision(counter(**self._miss(site, str(reason), shape, served, near)), self._recorded(site, route))
        config, fastest = pins.configs[id], pins.by_id[id].nearby.authors
        try:
            pinned = site.pinned(config, args, kwargs)
        except Exception as error:
            return _Decision(counter(miss=_failure(config, error)), self._recorded(site, None))
        return _Decision(counter(hit=id), self.serve(site, id, pinned, _lazy(partial(site.authors, fastest, config))))

    def _from_nearest(
        self, site: Site, pins: Pins, shape: Shape, args: Args, kwargs: Kwargs
    ) -> tuple[Route | None, str | None, Pin | None]:
        """The route of a launch with no pin, what it takes from the nearest pin, and that pin."""
        if self._exact or pins.goal.bitwise:
            return None, None, None
        (near, *_), has_evidence = self._nearest(site, pins, shape, args, kwargs)
        winner = near.entry.config
        with suppress(Exception):  # it may not compile for these arguments
            if has_evidence and site.allows(winner, args, kwargs):
                return site.pinned(winner, args, kwargs), WINNER, near
        with suppress(Exception):
            route = site.authors(near.nearby.authors, winner, args, kwargs)
            return route, AUTHORS if site.tunes else None, near
        return None, None, None

    def _nearest(
        self, site: Site | CallSite, pins: Pins, shape: Shape, args: Args, kwargs: Kwargs
    ) -> tuple[list[Pin], bool]:
        """The pins, nearest first, and whether its winner may run here. A recording needs the author's results."""
        family, sizes = site.sizes(args, kwargs)
        dtype = str(site.leading_tensor(args, kwargs).dtype).removeprefix("torch.")
        near = (ranked := nearest_first(pins.by_id.values(), family, dtype, shape))[0]
        if self._recorder or not (evidence := near.nearby.evidence) or family != near.nearby.family:
            return ranked, False
        # Inductor's limits on its tiles hold at any size.
        tiles = [] if site.module == INDUCTOR else changed_tiles(evidence.config, near.nearby.authors)
        return ranked, evidence.covers(sizes, tiles)

    def _miss(
        self, site: Site | CallSite, reason: str, shape: Shape, served: str | None = None, near: Pin | None = None
    ) -> dict[str, str]:
        """The outcome to log."""
        outcome, named = {"miss": reason} | ({"served": served} if served else {}), self._named[site.source]
        if (text := shape_text(shape)) not in named and len(named) >= _MAX_NAMED:
            return outcome
        named.add(text)
        return outcome | {"shape": text} | ({"nearest": shape_text(near.entry.shape)} if served and near else {})

    def _recorded(self, site: Site, route: Route | None) -> Route | None:
        if self._recorder is None:
            return route
        if route is not None:
            site = copy.copy(site)
            site.run = lambda *args, **kwargs: route(args, kwargs)
        return self._recorder.route(site)  # type: ignore[no-any-return]

    def _why_none(self, site: Site | CallSite, gpu: str) -> str:
        if self._pins(site.name, site.source, gpu).were_searched:
            return NO_GAIN
        if site.source in self._callers:  # it was tuned with its host function
            return NOT_TUNED
        files = self._files(gpu, site.name) if site.module != INDUCTOR else ()
        edited = any(f".{site.module}:" in str(file.template) and file.source != site.source for file in files)
        return "edited since it was tuned" if edited else "not tuned on this card"

    def route_calls(self, function: FunctionType, definition: Definition, launches: bool) -> Run:
        """The launches of a call that runs as it is written take their own pins."""
        counts, site = self._log.counts, CallSite(function, definition)
        written = self._recorder.route_calls(function, definition, launches) if self._recorder else function
        decided: dict[Hashable, _Decision] = {}

        def call(*args: Any, **kwargs: Any) -> Any:
            args = site.unpacked(args)
            try:
                if (found := decided.get(facts := site.key(args, kwargs))) is None:
                    if len(decided) >= _MAX_REMEMBERED:
                        decided.clear()
                    found = decided[facts] = self._decide_call(site, args, kwargs, partial(decided.__setitem__, facts))
            except Exception:  # these are no real tensors
                return function(*args, **kwargs)
            counts[found[0]] += 1
            return found[1](args, kwargs) if found[1] else written(*args, **kwargs)

        hide_from_dynamo(call)
        return call

    def _decide_call(self, site: CallSite, args: Args, kwargs: Kwargs, settle: _Settle) -> _Decision:
        gpu = gpu_of(site.leading_tensor(args, kwargs)).name
        counter = partial(self._counter, kernel=site.name, source=site.source, gpu=gpu)
        if not (pins := self._pins(site.name, site.source, gpu)).configs:
            # To record misses, every host function is intercepted. One that never had a pin does not count.
            is_counted = not self._recorder or self._files(gpu, site.name)
            return _Decision(counter(miss=self._why_none(site, gpu)) if is_counted else 0, None)
        shape = site.shape(args, kwargs)
        if (pin := pins.by_id.get(id := str(shape[ID]))) is not None:
            releasing = pins if self.skips_hooks else None
            return self._pinned_call(site, pin, counter(hit=id), counter, settle, releasing, id)
        missed = counter(**self._miss(site, NOT_TUNED, shape))
        if self._exact or pins.goal.bitwise:
            return _Decision(missed, None)
        (near, *farther), has_evidence = self._nearest(site, pins, shape, args, kwargs)
        # The call may take a branch that the nearest one did not.
        self._callers |= {source: pin for pin in (*reversed(farther), near) for source in pin.nearby.kernels}
        if not has_evidence:
            return _Decision(missed, None)

        def first_call(args: Args, kwargs: Kwargs) -> Any:
            """The host code may branch on a size, so the winner waits until it has made the tuned shapes' launches."""
            settle(_Decision(missed, None))
            result, launches = _with_launches(site.function, args, kwargs)
            if launches == set(near.nearby.launches):
                served = counter(**self._miss(site, NOT_TUNED, shape, WINNER, near))
                settle(self._pinned_call(site, near, served, counter, settle))
            return result

        return _Decision(missed, first_call)

    def _pinned_call(
        self,
        site: CallSite,
        pin: Pin,
        hit: int,
        counter: _Counter,
        settle: _Settle,
        pins: Pins | None = None,
        id: str | None = None,
    ) -> _Decision:
        """With `pins` that gain nothing, the function is released. A shape's own pin comes with its `id`."""
        pinned = (Overridden if id else _AtOtherShape)(site.function, site.definition, pin.entry.config)
        pinned.repeats = True

        def first_call(args: Args, kwargs: Kwargs) -> Any:
            """If the pin fails before the call has changed a tensor, the function as written can take over."""
            before, launched = versions(tensors := site.tensors(args, kwargs)), list[Any]()
            pinned.observe = lambda kernel, run, args, kwargs: launched.append(site_of(kernel, run))
            try:
                result = pinned(args, kwargs)
            except Exception as error:
                failure = _failure(pin.entry.config, error)
                settle(missed := _Decision(counter(miss=failure), None))
                self._log.counts[hit] -= 1
                self._log.counts[missed.counter] += 1
                if pinned.launched or before != versions(tensors):
                    error.add_note(f"tuner: {site.name}: {failure}")
                    raise
            else:
                pinned.observe, own = None, next(iter(pin.nearby.authors), {})
                authors = _lazy(lambda *_: Overridden(site.function, site.definition, own))
                settle(_Decision(hit, self.serve(site, id or "", pinned, authors)))
                if pins and pins.gain_nothing and not self._recorder:
                    self._release(site, pins, launched, hit)
                return result
            return site.function(*args, **kwargs)

        return _Decision(hit, first_call)

    def _release(self, site: CallSite, pins: Pins, launched: list[Site], hit: int) -> None:
        """Gives the function its own code back, once no kernel of any of its tuned calls can have an autotuner."""
        self._untimed |= {each.source for each in launched if not each.tunes}
        kernels = {each.source for each in launched}.union(*(pin.nearby.kernels for pin in pins.by_id.values()))
        if kernels <= self._untimed:
            self._released |= dict.fromkeys(kernels, hit)
            release(site.function)


class _AtOtherShape(Overridden):
    """A winner at a call that it was not gated at. There each autotuner's pruner has the last word on its config."""

    def _route(self, kernel: Any, run: Run, args: Args, kwargs: Kwargs) -> Route:
        if (site := site_of(kernel, run)).tunes:
            values = _values_for(site, self.config)
            if not (values and site.allows(values, args, kwargs)):
                return site.authors([], values, args, kwargs)
        return super()._route(kernel, run, args, kwargs)


def _with_launches(function: Run, args: Args, kwargs: Kwargs) -> tuple[Any, set[str]]:
    """What the function returns, and its launches as `Nearby` names them."""
    launches = set()

    def observe(kernel: Any, run: Run, args: Args, kwargs: Kwargs) -> Any:
        try:
            launches.add(site_of(kernel, run).family(args, kwargs))
        except Exception:
            launches.add("unknown")
        return run(*args, **kwargs)

    offer_launches()
    outer, thread.call = thread.call, observe
    try:
        return function(*args, **kwargs), launches
    finally:
        thread.call = outer


def _values_for(site: Site, config: Config) -> Config:
    """What the config of a host function says of one kernel's autotuner."""
    names = dict.fromkeys([*(name for own in site.kernel.configs for name in own.kwargs), *LAUNCH_OPTIONS])
    values = {name: config.get(f"{site.name}.{name}", config.get(name)) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _lazy(make: Callable[[Args, Kwargs], Route]) -> Route:
    """A route that is made at its first launch."""
    made: list[Route] = []

    def route(args: Args, kwargs: Kwargs) -> Any:
        if not made:
            made.append(make(args, kwargs))
        return made[0](args, kwargs)

    return route


def _failure(config: Config, error: Exception) -> str:
    return f"its pin {text_of(config)} fails: {summary(error, 200)}"
