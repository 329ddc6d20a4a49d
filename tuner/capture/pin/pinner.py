"""Runs in the pinned program: launches each known shape with its winner, and all else as the author would."""

from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

from tuner.capture.arguments import first_tensor
from tuner.capture.event_log import Ledger
from tuner.capture.hooks import Route
from tuner.capture.pin.files import pin_files, pins_of
from tuner.capture.site import ID, Args, Kwargs, Site
from tuner.core.errors import summary
from tuner.core.gpu import INTERPRETER
from tuner.core.task import text_of
from tuner.formats.capture import INDUCTOR
from tuner.formats.config_file import Entry
from tuner.runtime.device import gpu_of

# A service that sees a new length with each request must not grow for ever.
_MAX_REMEMBERED = 4096

_Decision = tuple[int, Route | None]  # the count that such launches add to, and their pin


class Pinner:
    def __init__(self, session: Path, folders: list[str]) -> None:
        self._ledger = Ledger(session)
        self._folders = [Path(folder) for folder in folders]
        self._pins = cache(lambda name, source, gpu: pins_of(self._folders, name, source, gpu))
        self._slots: dict[tuple[Any, ...], int] = {}

    def route(self, site: Site) -> Route:
        counts, key, run = self._ledger.counts, site.key, site.run
        decided: dict[Hashable, _Decision] = {}
        always: _Decision | None = None  # a kernel with no pins is spared the key

        def launch(args: Args, kwargs: Kwargs) -> Any:
            nonlocal always
            try:
                found = always or decided.get(facts := key(args, kwargs))
                if found is None:
                    if len(decided) >= _MAX_REMEMBERED:
                        decided.clear()
                    gpu = (INTERPRETER if site.interpreted else gpu_of(first_tensor(site.named(args, kwargs)))).name
                    about = {"kernel": site.name, "source": site.source, "gpu": gpu}
                    if pins := self._pins(site.name, site.source, gpu):
                        found = decided[facts] = self._decide(site, pins, about, args, kwargs)
                    else:
                        found = always = self._slot(about, miss=self._why_none(site, gpu)), None
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return run(*args, **kwargs)
            counts[found[0]] += 1
            return found[1](args, kwargs) if found[1] else run(*args, **kwargs)

        return launch

    def _decide(
        self, site: Site, pins: dict[str, Entry], about: dict[str, str], args: Args, kwargs: Kwargs
    ) -> _Decision:
        id = str(site.shape(args, kwargs)[ID])
        if id not in pins:
            return self._slot(about, miss="shapes that were not tuned"), None
        try:
            route = site.pinned(pins[id].config, args, kwargs)
        except Exception as error:
            miss = f"its pin {text_of(pins[id].config)} fails: {summary(error, 200)}"
            return self._slot(about, miss=miss), None
        return self._slot(about, hit=id), route

    def _why_none(self, site: Site, gpu: str) -> str:
        files = pin_files(self._folders, gpu, site.name) if site.module != INDUCTOR else ()
        edited = any(f".{site.module}:" in str(file.template) and file.source != site.source for file in files)
        return "edited since it was tuned" if edited else "not tuned on this card"

    def _slot(self, about: dict[str, str], **outcome: str) -> int:
        key = (*about.values(), *outcome.items())
        if key not in self._slots:
            self._slots[key] = self._ledger.note(**about, **outcome)
        return self._slots[key]
