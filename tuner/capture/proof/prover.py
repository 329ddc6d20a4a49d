"""Runs in the program whose pins are being proved: each launch takes the pin or the author's config, by turns."""

import random
from collections.abc import Iterator
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from triton import knobs

from tuner.backends.launch_hooks import Args, Kwargs, Route
from tuner.backends.tracers import CardTracer, InterpreterTracer, follow_graphs
from tuner.capture.host.call_site import CallSite
from tuner.capture.interrupt import note_launch
from tuner.capture.pin.pinner import Pinner
from tuner.capture.proof.trace import Mark
from tuner.capture.proof.windows import Windows
from tuner.capture.site import Site


class Prover(Pinner):
    skips_hooks = False

    def __init__(self, session: Path, compared: list[str], reverse: bool, **settings: Any) -> None:
        """`compared` names pins as a `Mark` does. A CUDA graph keeps its configs, so a second run can `reverse` all."""
        super().__init__(session, **settings)
        self._session_folder = session
        # A graph has turns of its own, since the number of timed launches before it differs between runs.
        self._turns = {pin: (turns(pin, reverse), turns(pin, reverse)) for pin in compared}
        windows = self._windows = Windows(InterpreterTracer() if knobs.runtime.interpret else CardTracer(), self._log)
        if not knobs.runtime.interpret:
            follow_graphs(torch.cuda.CUDAGraph, windows.begin_graph, windows.end_graph, windows.replay)
        Finalize(None, windows.close, exitpriority=0)  # unlike `atexit`, it also runs in multiprocessing's children

    def route(self, site: Site) -> Route:
        note_launch(self._session_folder)
        return self._marked(super().route(site))

    def _marked(self, inner: Route) -> Route:
        is_new = True

        def launch(args: Args, kwargs: Kwargs) -> Any:
            nonlocal is_new
            if not is_new and self._windows.count_untraced():
                return inner(args, kwargs)
            with self._windows.span():
                if is_new:
                    is_new = False
                    self._windows.note_warm_up()
                return inner(args, kwargs)

        return launch

    def serve(self, site: Site | CallSite, id: str, pinned: Route, authors: Route) -> Route:
        note_launch(self._session_folder)
        self._windows.note_warm_up()
        if (pin := f"{site.source}-{id}") not in self._turns:
            return self._marked(pinned) if isinstance(site, CallSite) else pinned  # a call's launches take no `route`
        is_loaded = False  # the author's first launch may compile or tune, which no graph can hold and is no sample
        is_counted = not isinstance(site, CallSite)  # by `_marked`, which lies around it

        def launch(args: Args, kwargs: Kwargs) -> Any:
            nonlocal is_loaded
            if is_loaded and is_counted and self._windows.is_untraced():
                return authors(args, kwargs)
            with self._windows.span() as span:
                if span.mark is None and not is_loaded:
                    self._windows.note_warm_up()
                    span.mark, is_loaded = Mark(pinned=span.in_graph), not span.in_graph
                elif span.mark is None:
                    span.mark = Mark(pin, span.timed and next(self._turns[pin][span.in_graph]), span.in_graph)
                return (pinned if span.mark.pinned else authors)(args, kwargs)

        return launch


def turns(seed: str, reverse: bool) -> Iterator[bool]:
    """Whether each launch is pinned. Strict turns would give each place in a model's step always the same config."""
    order = random.Random(seed)
    while True:
        first = (order.random() < 0.5) != reverse
        yield from (first, not first)
