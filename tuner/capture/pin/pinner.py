"""Runs in the pinned program: launches each known shape with its winner, and all else as the author would."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run, hide_from_dynamo
from tuner.backends.torch_objects import versions
from tuner.capture.event_log import EventLog
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.definition import Definition
from tuner.capture.host.entry import notice_launch, release
from tuner.capture.host.overrides import Overridden
from tuner.capture.pin.files import gains_nothing, pin_files, pins_of
from tuner.capture.site import Site, Untunable
from tuner.capture.triton_sites import site_of
from tuner.core.errors import summary
from tuner.core.gpu import INTERPRETER
from tuner.core.task import Config, text_of
from tuner.formats.capture import INDUCTOR
from tuner.runtime.device import gpu_of

# A service that sees a new length with each request must not grow for ever.
_MAX_REMEMBERED = 4096


class _Decision(NamedTuple):
    counter: int  # in the event log
    pinned: Route | None


class Pinner:
    def __init__(self, session: Path, folders: list[str]) -> None:
        self._log = EventLog(session)
        self._folders = [Path(folder) for folder in folders]
        self._pins = cache(partial(pins_of, self._folders))
        self._counter = cache(self._log.add)  # equal outcomes share one
        self._released: dict[str, int] = {}  # by their kernels' source, the counters of functions that run as written

    def route(self, site: Site) -> Route:
        counts, key, run = self._log.counts, site.key, site.run
        decided: dict[Hashable, _Decision] = {}
        always: _Decision | None = None  # for a kernel with no pins, no key is computed

        def launch(args: Args, kwargs: Kwargs) -> Any:
            nonlocal always
            try:
                found = always or decided.get(facts := key(args, kwargs))
                if found is None:
                    if len(decided) >= _MAX_REMEMBERED:
                        decided.clear()
                    notice_launch()
                    gpu = (INTERPRETER if site.interpreted else gpu_of(site.leading_tensor(args, kwargs))).name
                    counter = partial(self._counter, kernel=site.name, source=site.source, gpu=gpu)
                    if pins := self._pins(site.name, site.source, gpu):
                        outcome, pinned = _decide(site, pins, args, kwargs)
                        found = decided[facts] = _Decision(counter(**outcome), pinned)
                    elif site.source in self._released:
                        found = always = _Decision(self._released[site.source], None)
                    else:
                        found = always = _Decision(counter(miss=self._why_none(site, gpu)), None)
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return run(*args, **kwargs)
            counts[found[0]] += 1
            return found[1](args, kwargs) if found[1] else run(*args, **kwargs)

        return launch

    def route_calls(self, function: FunctionType, definition: Definition, launches: bool) -> Run:
        """A call with no pin runs as it is written, and its launches take their own pins."""
        counts, site = self._log.counts, CallSite(function, definition)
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
            return found[1](args, kwargs) if found[1] else function(*args, **kwargs)

        hide_from_dynamo(call)
        return call

    def _decide_call(
        self, site: CallSite, args: Args, kwargs: Kwargs, settle: Callable[[_Decision], None]
    ) -> _Decision:
        gpu = gpu_of(site.leading_tensor(args, kwargs)).name
        counter = partial(self._counter, kernel=site.name, source=site.source, gpu=gpu)
        pins, id = self._pins(site.name, site.source, gpu), site.id(args, kwargs)
        if id not in pins:
            return _Decision(counter(miss="shapes that were not tuned" if pins else self._why_none(site, gpu)), None)
        pinned, hit = Overridden(site.function, site.definition, pins[id]), counter(hit=id)

        def first_call(args: Args, kwargs: Kwargs) -> Any:
            """If the pin fails before the call has changed a tensor, the function as written can take over."""
            before, launched = versions(tensors := site.tensors(args, kwargs)), list[Any]()
            pinned.observe = lambda kernel, run, args, kwargs: launched.append(site_of(kernel, run))
            try:
                result = pinned(args, kwargs)
            except Exception as error:
                failure = f"its pin {text_of(pins[id])} fails: {summary(error, 200)}"
                settle(missed := _Decision(counter(miss=failure), None))
                self._log.counts[hit] -= 1
                self._log.counts[missed.counter] += 1
                if pinned.launched or before != versions(tensors):
                    error.add_note(f"tuner: {site.name}: {failure}")
                    raise
            else:
                pinned.observe = None
                settle(_Decision(hit, pinned))
                tunes = any(len(getattr(each.kernel, "configs", ())) > 1 for each in launched)
                if not tunes and gains_nothing(self._folders, site.name, site.source, gpu):
                    self._released |= {each.source: hit for each in launched}
                    release(site.function)
                return result
            return site.function(*args, **kwargs)

        return _Decision(hit, first_call)

    def _why_none(self, site: Site | CallSite, gpu: str) -> str:
        files = pin_files(self._folders, gpu, site.name) if site.module != INDUCTOR else ()
        edited = any(f".{site.module}:" in str(file.template) and file.source != site.source for file in files)
        return "edited since it was tuned" if edited else "not tuned on this card"


def _decide(site: Site, pins: dict[str, Config], args: Args, kwargs: Kwargs) -> tuple[dict[str, str], Route | None]:
    """The outcome to log, and the pinned launch if there is one."""
    try:
        id = site.find_pin(pins, args, kwargs)
    except Untunable as reason:
        return {"miss": str(reason)}, None
    try:
        return {"hit": id}, site.pinned(pins[id], args, kwargs)
    except Exception as error:
        return {"miss": f"its pin {text_of(pins[id])} fails: {summary(error, 200)}"}, None
