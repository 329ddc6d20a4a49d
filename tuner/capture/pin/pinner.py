"""Runs in the pinned program: launches each known shape with its winner, and all else as the author would."""

from collections.abc import Hashable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tuner.backends.launch_hooks import Args, Kwargs, Route
from tuner.capture.arguments import first_tensor
from tuner.capture.event_log import EventLog
from tuner.capture.pin.files import pin_files, pins_of
from tuner.capture.site import Site, Untunable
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
                    gpu = (INTERPRETER if site.interpreted else gpu_of(first_tensor(site.named(args, kwargs)))).name
                    counter = partial(self._counter, kernel=site.name, source=site.source, gpu=gpu)
                    if pins := self._pins(site.name, site.source, gpu):
                        outcome, pinned = _decide(site, pins, args, kwargs)
                        found = decided[facts] = _Decision(counter(**outcome), pinned)
                    else:
                        found = always = _Decision(counter(miss=self._why_none(site, gpu)), None)
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return run(*args, **kwargs)
            counts[found[0]] += 1
            return found[1](args, kwargs) if found[1] else run(*args, **kwargs)

        return launch

    def _why_none(self, site: Site, gpu: str) -> str:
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
