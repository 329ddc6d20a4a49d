"""Runs in the captured program: counts and times its launches, and records one of each of the hottest shapes."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run, hide_from_dynamo, no_dispatch_modes, thread
from tuner.backends.tracers import follow_graphs
from tuner.capture.arguments import with_slots
from tuner.capture.event_log import EventLog
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.definition import Definition
from tuner.capture.host.entry import notice_launch
from tuner.capture.interrupt import note_launch
from tuner.capture.kernel_text import KernelText
from tuner.capture.pickling import pickle_recipe
from tuner.capture.record import tunability
from tuner.capture.record.blob_store import BlobStore, DiskFull, blob_names
from tuner.capture.record.calls import CallRecorder
from tuner.capture.record.effects import noting_effects
from tuner.capture.record.sampling import samples_of
from tuner.capture.record.shapes import KernelShapes, ShapeState
from tuner.capture.record.timing import timed
from tuner.capture.site import ID, LaunchInfo, Site, Untunable, reason_of
from tuner.capture.spaces import Traits
from tuner.formats.capture import INDUCTOR, Recording

_SAMPLES = 3  # launches of each shape that are timed


class Recorder:
    def __init__(self, session: Path, data: str, max_bytes: int, max_shapes: int, autotune: bool = True) -> None:
        """Without `autotune`, an author's autotuner takes one config that compiles, and times none."""
        self._session, self._autotune = session, autotune
        self._log, self._blobs = EventLog(session), BlobStore(Path(data), max_bytes)
        self._kernels: dict[str, KernelShapes] = defaultdict(lambda: KernelShapes(self._log, session, max_shapes))
        path = [str(Path(p).resolve()) for p in sys.path]
        self._log.add(python="{}.{}".format(*sys.version_info), path=path, autotuned=autotune)
        self._counts = _Counts()

    def route(self, site: Site) -> Route:
        if not self._autotune:
            site.never_tune()
        kernel = self._kernels[site.source]
        by_key: dict[Hashable, ShapeState] = {}

        def launch(args: Args, kwargs: Kwargs) -> Any:
            try:
                state = by_key.get(key := site.seedless_key(args, kwargs)) or self._state(site, kernel, args, kwargs)
            except Exception:  # these are no real tensors, or the call is one that Triton will refuse
                return site.run(*args, **kwargs)
            if not kernel.is_full or state.chosen:
                by_key[key] = state
            self._counts.add(kernel, state)
            on_card = not site.interpreted
            if not state.chosen or state.samples >= _SAMPLES or (on_card and torch.cuda.is_current_stream_capturing()):
                return site.run(*args, **kwargs)
            state.samples += 1
            if site.module != INDUCTOR:  # Inductor's host code has no tile to vary
                notice_launch()
            recording = _LaunchRecorder(site, state, self._log, self._blobs, args, kwargs) if _claim(state) else None
            run = recording.start() if recording else partial(site.run, *args, **kwargs)
            result, time_us = timed(run, on_card, site.module != INDUCTOR)
            self._log.add(**state.about, time_us=time_us)
            if recording:
                recording.finish()
            return result

        return launch

    def route_calls(self, function: FunctionType, definition: Definition, launches: bool) -> Run:
        """Records the first call of each shape. Its launches are recorded as well, for when it cannot be tuned."""
        site = CallSite(function, definition)
        is_host: bool | None = launches or None  # until the first call shows it
        by_key: dict[Hashable, ShapeState] = {}

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_host
            args = site.unpacked(args)
            try:
                if not (is_host := site.may_launch(args, kwargs) if is_host is None else is_host):
                    raise Untunable
                kernel = self._kernels[site.source]
                state = by_key.get(key := site.key(args, kwargs)) or self._state(site, kernel, args, kwargs)
            except Exception:  # it launches nothing, or these are no real tensors
                return function(*args, **kwargs)
            if not kernel.is_full or state.chosen:
                by_key[key] = state
            self._counts.add(kernel, state)
            if state.claim and not (
                site.leading_tensor(args, kwargs).is_cuda and torch.cuda.is_current_stream_capturing()
            ):
                claimed, state.claim = _claim(state), None
                if claimed:
                    return self._record_call(site, state, args, kwargs)
            return _as_one_call(function, args, kwargs) if state.has_tiles else function(*args, **kwargs)

        hide_from_dynamo(call)
        return call

    def _record_call(self, site: CallSite, state: ShapeState, args: Args, kwargs: Kwargs) -> Any:
        recorder = None
        with _logging_errors(self._log, state):
            recorder = CallRecorder(site, args, kwargs, self._blobs)
        if recorder is None:
            return site.function(*args, **kwargs)
        with noting_effects(recorder.trace):
            result = recorder.run(site.function, args, kwargs)
        with _logging_errors(self._log, state):
            recording = recorder.finish(recorder.tensors)
            # Its default would have each autotuner's untimed config, which may be far slower than the author's choice.
            if not self._autotune and recording.call and recording.call.tiles and recording.call.required:
                raise Untunable("its autotuner did not run; tuner capture runs it, and records the whole function")
            self._log.add(**state.about, recording=asdict(recording))
            state.has_tiles = bool(recording.call and recording.call.tiles)
        return result

    def _state(self, site: Site | CallSite, kernel: KernelShapes, args: Args, kwargs: Kwargs) -> ShapeState:
        note_launch(self._session)
        shape = site.shape(args, kwargs)

        def make() -> ShapeState:
            is_function = isinstance(site, CallSite)
            names = {"name": site.name, "module": site.module, "source": site.source, "function": is_function}
            dtype = str(site.leading_tensor(args, kwargs).dtype).removeprefix("torch.")
            elements = sum(tensor.numel() for tensor in _tensors(site, args, kwargs))
            facts = site.sizes(args, kwargs)._asdict()
            facts["seeded_id"] = None if isinstance(site, CallSite) else site.seeded_id(args, kwargs)
            return ShapeState(names | {"shape": shape, "dtype": dtype}, facts, elements)

        return kernel.state(str(shape[ID]), make)


class _Counts:
    """Counts a launch or a call that a CUDA graph holds again at each replay."""

    def __init__(self) -> None:
        self._graphs: WeakKeyDictionary[Any, list[tuple[KernelShapes, ShapeState]]] = WeakKeyDictionary()
        self._captured: list[tuple[KernelShapes, ShapeState]] | None = None
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            follow_graphs(torch.cuda.CUDAGraph, self._begin_graph, self._end_graph, self._replay)

    def add(self, kernel: KernelShapes, state: ShapeState) -> None:
        kernel.count(state)
        if self._captured is not None:
            self._captured.append((kernel, state))

    def _begin_graph(self, graph: Any) -> None:
        self._captured = self._graphs[graph] = []

    def _end_graph(self) -> None:
        self._captured = None

    @contextmanager
    def _replay(self, graph: Any) -> Iterator[None]:
        yield
        for kernel, state in self._graphs.get(graph, ()):
            kernel.count(state)


def _tensors(site: Site | CallSite, args: Args, kwargs: Kwargs) -> Iterable[Tensor]:
    if isinstance(site, CallSite):
        return site.tensors(args, kwargs)
    found: dict[str, Tensor] = {}
    with_slots([*args, *kwargs.values()], "", found)
    return found.values()


@dataclass
class _LaunchRecorder:
    """Records one launch: its tensors before it runs, and its code and configs after."""

    site: Site
    state: ShapeState
    log: EventLog
    blobs: BlobStore
    args: Args
    kwargs: Kwargs
    tensors: dict[str, Tensor] = field(default_factory=dict)
    saved: bool = False

    def start(self) -> Callable[[], Any]:
        """A function that runs the launch."""
        with _logging_errors(self.log, self.state):
            self.site.prepare(self.args)
            return self.site.run_recorded(self.args, self.kwargs, self._save_tensors)
        return partial(self.site.run, *self.args, **self.kwargs)

    def _save_tensors(self) -> None:
        with _logging_errors(self.log, self.state):
            keywords = {} if self.site.module == INDUCTOR else self.kwargs  # its one keyword is a stream's address
            given = self.site.named(self.args, keywords)
            self._arguments = {name: with_slots(value, name, self.tensors) for name, value in given.items()}
            tunability.check_arguments(self.tensors, self._arguments)
            self._with_addresses = tunability.tensors_with_addresses(self.tensors)
            generated = self.site.module == INDUCTOR
            samples = samples_of(self.tensors, KernelText.source_of(self.site.kernel.fn)[0]) if generated else {}
            self._storages, self._views = self.blobs.store_tensors(self.tensors, samples)
            self._sampled = sorted(self._views[label].storage for label in samples)
            self.saved = True

    def finish(self) -> None:
        if not self.saved:
            return
        with _logging_errors(self.log, self.state):
            info = self.site.info(self.args, self.kwargs)
            positional = tuple(self._arguments[name] for name in self.site.named(self.args, {}))
            keywords = {name: with_slots(value, name, {}) for name, value in info.recipe.kwargs.items()}
            code, texts = pickle_recipe(replace(info.recipe, args=positional, kwargs=keywords))
            if self._did_nothing(info, texts):
                if self.state.claim:  # a count does not always make a new shape, so a later launch may have work
                    self.state.claim.unlink(missing_ok=True)
                raise Untunable(tunability.EMPTY)
            tunability.check_pointers(self.tensors, self._with_addresses, texts)
            (recipe,) = self.blobs.store([memoryview(code)])
            recording = Recording(
                recipe, self._storages, self._views, info.default, info.authors, info.constants, sampled=self._sampled
            )
            self.log.add(**self.state.about, recording=asdict(recording), **asdict(info.propose(Traits.of(texts))))

    def _did_nothing(self, info: LaunchInfo, texts: list[str]) -> bool:
        if self.site.module != INDUCTOR and info.recipe.has_empty_grid(info.default, self.args, self.kwargs):
            return True
        empty_batch = tunability.looks_empty(self.tensors, self._arguments, texts)
        return empty_batch and blob_names(self.tensors) == [name for name, _ in self._storages]


@contextmanager
def _logging_errors(log: EventLog, state: ShapeState) -> Iterator[None]:
    """Whatever goes wrong with a recording becomes its reason, and the program goes on."""
    try:
        with no_dispatch_modes(), torch.no_grad():
            yield
    except Exception as error:
        if isinstance(error, DiskFull):
            log.mark_write_failed()
        log.add(**state.about, reason=reason_of(error))


def _as_one_call(function: Run, args: Args, kwargs: Kwargs) -> Any:
    """The host functions that it calls are tuned as part of it, so they are not recorded."""
    thread.call = lambda kernel, run, args, kwargs: run(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    finally:
        thread.call = None


def _claim(state: ShapeState) -> bool:
    """Whether this launch is the first of its shape, in any process."""
    with suppress(OSError):
        if state.claim:
            os.close(os.open(state.claim, os.O_CREAT | os.O_EXCL))
            return True
    return False
