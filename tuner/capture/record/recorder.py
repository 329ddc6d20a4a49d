"""Runs in the captured program: counts and times its launches, and records the first of each shape."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tuner.capture.arguments import first_tensor, hollowed
from tuner.capture.event_log import Ledger
from tuner.capture.hooks import Route
from tuner.capture.pickling import frozen
from tuner.capture.record.blob_store import Vault
from tuner.capture.record.clock import timed
from tuner.capture.record.tunability import check_arguments
from tuner.capture.site import Args, Kwargs, Site, Untunable
from tuner.capture.spaces import Traits
from tuner.core.errors import summary
from tuner.formats.capture import INDUCTOR, Recording

_SAMPLES = 3  # launches of each shape that are timed


@dataclass
class _Tally:
    about: dict[str, Any]  # names the kernel and the shape in each note
    slot: int
    samples: int = 0
    claim: Path | None = None  # until some process has recorded it


@dataclass
class _Known:
    """The shapes of one kernel. Several objects may stand for it, and several keys for one shape."""

    by_id: dict[str, _Tally] = field(default_factory=dict)
    overflow: _Tally | None = None


class Recorder:
    def __init__(self, session: Path, data: str, max_bytes: int, max_shapes: int) -> None:
        self._session, self._max_shapes = session, max_shapes
        self._ledger, self._vault = Ledger(session), Vault(Path(data), max_bytes)
        self._known: dict[str, _Known] = {}
        self._ledger.note(python="{}.{}".format(*sys.version_info), path=[str(Path(p).resolve()) for p in sys.path])

    def route(self, site: Site) -> Route:
        known, counts = self._known.setdefault(site.source, _Known()), self._ledger.counts
        tallies: dict[Hashable, _Tally] = {}

        def launch(args: Args, kwargs: Kwargs) -> Any:
            try:
                tally = tallies.get(key := site.key(args, kwargs)) or self._tally(site, known, args, kwargs)
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return site.run(*args, **kwargs)
            if tally is not known.overflow:
                tallies[key] = tally
            counts[tally.slot] += 1
            on_card = not site.interpreted
            if tally.samples >= _SAMPLES or (on_card and torch.cuda.is_current_stream_capturing()):
                return site.run(*args, **kwargs)
            tally.samples += 1
            finish = self._begin(site, tally, args, kwargs) if _claimed(tally) else None
            result, time_us = timed(lambda: site.run(*args, **kwargs), on_card, site.module != INDUCTOR)
            self._ledger.note(**tally.about, time_us=time_us)
            if finish:
                finish()
            return result

        return launch

    def _tally(self, site: Site, known: _Known, args: Args, kwargs: Kwargs) -> _Tally:
        kernel = {"name": site.name, "module": site.module, "source": site.source}
        shape = site.shape(args, kwargs)
        dtype = str(first_tensor(site.named(args, kwargs)).dtype).removeprefix("torch.")
        name = f"{site.source}-{shape['id']}"
        if name not in known.by_id:
            if len(known.by_id) >= self._max_shapes:
                about = {**kernel, "shape": {}, "dtype": ""}
                reason = f"only {self._max_shapes} shapes of a kernel are recorded (--max-shapes)"
                known.overflow = known.overflow or _Tally(about, self._ledger.note(**about, reason=reason), _SAMPLES)
                return known.overflow
            about = {**kernel, "shape": shape, "dtype": dtype}
            known.by_id[name] = _Tally(about, self._ledger.note(**about), claim=self._session / f"{name}.claim")
        return known.by_id[name]

    def _begin(self, site: Site, tally: _Tally, args: Args, kwargs: Kwargs) -> Callable[[], None] | None:
        """Saves the tensors as they are before the launch. What it returns saves the rest, afterwards."""
        tensors: dict[str, Tensor] = {}
        with self._excused(tally):
            site.prepare(args, kwargs)
            given = site.named(args, {} if site.module == INDUCTOR else kwargs)  # its one keyword is a stream's address
            hollow = {name: hollowed(value, name, tensors) for name, value in given.items()}
            check_arguments(tensors, hollow)
            storages, views = self._vault.store_tensors(tensors)

            def finish() -> None:
                with self._excused(tally):
                    seen = site.seen(args, kwargs)
                    positional = tuple(hollow[name] for name in site.named(args, {}))
                    keywords = {name: hollowed(value, name, {}) for name, value in seen.recipe.kwargs.items()}
                    code, texts = frozen(replace(seen.recipe, args=positional, kwargs=keywords))
                    traits = Traits.of(texts)
                    if traits.casts_to_pointer and any(view.dtype.endswith("int64") for view in views.values()):
                        raise Untunable("it makes pointers of integers, and what they point to is no argument")
                    (recipe,) = self._vault.store([memoryview(code)])
                    recording = Recording(recipe, storages, views, seen.default, seen.authors, seen.constants)
                    self._ledger.note(**tally.about, recording=asdict(recording), **asdict(seen.propose(traits)))

            return finish
        return None

    @contextmanager
    def _excused(self, tally: _Tally) -> Iterator[None]:
        """Whatever goes wrong with a recording, the program goes on."""
        try:
            with _disable_current_modes(), torch.no_grad():
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, Untunable) else f"it cannot be recorded: {summary(error)}"
            self._ledger.note(**tally.about, reason=reason)


def _claimed(tally: _Tally) -> bool:
    """Whether this process is the first to ask."""
    claim, tally.claim = tally.claim, None
    if claim is None:
        return False
    try:
        os.close(os.open(claim, os.O_CREAT | os.O_EXCL))
    except OSError:
        return False
    return True
