"""Records one call of a host function: its code and arguments before it runs, and what may vary in it after."""

import gc
import pickle
import random
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tuner.backends.launch_hooks import Args, Kwargs, Run, no_dispatch_modes, offer_launches, thread
from tuner.capture.accesses import argument_of, stored_and_loaded
from tuner.capture.arguments import with_slots
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.candidates import SeenLaunch, candidates
from tuner.capture.host.data_flow import Flow, Trace
from tuner.capture.host.grid_literals import grid_literals
from tuner.capture.host.kernel_uses import KernelUses
from tuner.capture.host.saved_call import CallRecipe, launch_signature, pickle_call
from tuner.capture.host.state import reachable
from tuner.capture.launcher import Heuristics, heuristics_of, with_heuristics
from tuner.capture.pickling import kernel_texts
from tuner.capture.record import tunability
from tuner.capture.record.blob_store import BlobStore
from tuner.capture.site import ID, Untunable, reason_of
from tuner.capture.spaces import Traits
from tuner.capture.triton_sites import PlainSite, site_of
from tuner.formats.capture import Call, Recording

_MAX_LAUNCHES = 64  # a function with more is a program, and the functions that it calls are tuned instead


class CallRecorder:
    """Its constructor and `finish` raise `Untunable`."""

    def __init__(self, site: CallSite, args: Args, kwargs: Kwargs, blobs: BlobStore) -> None:
        self._site, self._blobs = site, blobs
        if not site.tensors(args, kwargs):
            raise Untunable("it is passed no tensor")
        self.code, self.tensors, missing = pickle_call(site, args, kwargs)
        tunability.check_arguments(self.tensors, {k: v for k, v in site.named(args, kwargs).items() if type(v) is int})
        self._storages, self._views = blobs.store_tensors(self.tensors)
        self.trace = Trace(missing)
        self._launches: list[SeenLaunch] = []
        self._ids: Counter[str] = Counter()
        self._families: set[str] = set()
        self._signatures: list[str] = []
        self._texts: dict[str, None] = {}
        self._stored: list[tuple[str, weakref.ref[Any]]] = []  # the storages that kernels write to
        self._loaded: list[weakref.ref[Any]] = []

    def run(self, function: FunctionType, args: Args, kwargs: Kwargs, launch: Callable[..., Any] | None = None) -> Any:
        """Calls the function, or a copy of it. A `launch` takes the place of each kernel's `run`."""
        offer_launches()
        roots = {**self._site.named(args, kwargs), "": function}
        self._modes = torch.is_grad_enabled(), self._autocast()
        self._before, draws = self._storages_in(roots), self._random_states()
        outer, thread.call = thread.call, partial(self._launch, instead=launch)
        try:
            result = self.trace.run(function, self._site.definition, args, kwargs)
        finally:
            thread.call = outer
        self._draws = draws != self._random_states()
        self._after = self._storages_in(roots, {"result": result, "contexts": self.trace.contexts})
        self._lasting = {weakref.ref(storage) for storage in (*self._before, *self._after)}
        return result

    def _autocast(self) -> torch.dtype | None:
        kind = next(iter(self.tensors.values())).device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _random_states(self) -> list[object]:
        device = next(iter(self.tensors.values())).device
        with no_dispatch_modes():
            states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
            return [random.getstate(), pickle.dumps(np.random.get_state()), *(state.tolist() for state in states)]

    def _storages_in(
        self, roots: Mapping[str, Any], results: Mapping[str, Any] | None = None
    ) -> "weakref.WeakSet[Any]":
        """Of the `results` every attribute counts, as it does for the gate."""
        found: weakref.WeakSet[Any] = weakref.WeakSet()
        with self._noting_failure():
            objects = *reachable(roots, self._site.attributes_named), *reachable(results or {}, into_code=False)
            found.update(v.untyped_storage() for _, v in objects if isinstance(v, Tensor) and v.layout is torch.strided)
        return found

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            with no_dispatch_modes():
                yield
        except Exception as error:
            self.trace.failure = self.trace.failure or reason_of(error)

    def _launch(self, kernel: Any, run: Run, args: Args, kwargs: Kwargs, instead: Callable[..., Any] | None) -> Any:
        if len(self._launches) == _MAX_LAUNCHES:
            self.trace.failure = f"it launches more than {_MAX_LAUNCHES} kernels"
        site = None
        if not self.trace.failure:
            with self._noting_failure():
                site = site_of(kernel, run)
                id = f"{site.source}-{site.shape(args, kwargs)[ID]}"
        result = instead(kernel, run, args, kwargs) if instead else run(*args, **kwargs)
        if site and not self.trace.failure:
            with self._noting_failure():
                self._ids[id] += 1
                self._note(site, args, kwargs)
        return result

    def _note(self, site: PlainSite, args: Args, kwargs: Kwargs) -> None:
        site.prepare(args)
        info, texts = site.info(args, kwargs), kernel_texts(site.innermost)
        self._note_tensors(site, args, kwargs, texts)
        self._texts |= dict.fromkeys(texts)
        self._families.add(site.family(args, kwargs))
        self._signatures.append(launch_signature(site, args, kwargs))
        given = {name: value for name, value in site.named(args, kwargs).items() if name not in ("grid", "warmup")}
        configs = getattr(site.kernel, "configs", [])
        chosen = site.kernel.best_config.all_kwargs() if configs else {}
        values = with_heuristics(heuristics_of(site.kernel.fn), site.defaults() | given | chosen)
        flows, grid, place = self._flows(site, len(args))
        tuned = {name for name in chosen if len({str(each.all_kwargs().get(name)) for each in configs}) > 1}
        settable = (site.defaults() | given | chosen).keys() - tuned - dict(heuristics_of(site.kernel.fn)).keys()
        arguments = {n: _argument(n, v, flows.get(n) or Flow(), n in settable) for n, v in values.items()}
        uses, traits = KernelUses.of(site.innermost, values, site.constants), Traits.of(texts)
        heuristics = heuristics_of(self.trace.kernel if self.trace.launching else None)
        for name, source, sign in _derived_by(heuristics, values, site.constants & {name for name, _ in uses.steps}):
            arguments[name].sources |= {(variable, sign * way) for variable, way in arguments[source].reaching()}
        uses.counts |= {(name, -1) for name in _dividing_grid(kwargs["grid"], values, site.constants)}
        uses.counts |= {(name, -1) for name in self._written_in_grid()}
        options = info.default, info.propose(traits), len(configs) > 1, flows.keys() & kwargs.keys()
        self._launches.append(SeenLaunch(site.name, place, arguments, site.constants, grid, uses, traits, *options))

    def _written_in_grid(self) -> list[str]:
        """The keywords whose literal the grid divides by, unless data has a say in the function."""
        if self.trace.launching is None:
            return []
        frame, call = self.trace.launching
        literals = (each for each in grid_literals(frame.definition, call) if not frame.data.decides(each.division))
        return [keyword for each in literals for keyword in each.keywords]

    def _flows(self, site: PlainSite, count: int) -> tuple[dict[str, Flow], Flow, str]:
        """Of the arguments and of the grid, and the launch's place. One in code that is not followed has no tiles."""
        if self.trace.launching is None:
            code = site.innermost.fn.__code__
            return (
                dict.fromkeys(site.arg_names, Flow(measured=True)),
                Flow(),
                f"{code.co_filename}:{code.co_firstlineno}",
            )
        frame, call = self.trace.launching
        positional, keywords = frame.arguments(call, count)
        grid = keywords.get("grid") or frame.flow(getattr(call.func, "slice", call.func))
        place = f"{frame.definition.code.co_filename}:{call.lineno}"
        return dict(zip(site.arg_names, positional, strict=False)) | keywords, grid, place

    def _note_tensors(self, site: PlainSite, args: Args, kwargs: Kwargs, texts: list[str]) -> None:
        tensors: dict[str, Tensor] = {}
        others = {name: with_slots(value, name, tensors) for name, value in site.named(args, kwargs).items()}
        tunability.check_arguments(tensors, others)
        tunability.check_pointers(tensors, tunability.tensors_with_addresses(tensors), texts)
        stored, loaded = stored_and_loaded(*texts)
        for label, tensor in tensors.items():
            storage = weakref.ref(tensor.untyped_storage())
            self._stored += [(f"{label} of {site.name}", storage)] if argument_of(label) in stored else []
            self._loaded += [storage] if argument_of(label) in loaded else []

    def _hidden_result(self, inputs: Collection[UntypedStorage]) -> str | None:
        """A tensor that a kernel wrote to and that still exists, though it is no input and no result that is seen."""
        for name, reference in self._stored:
            is_other = (storage := reference()) is not None and not any(storage is each for each in inputs)
            if is_other and (storage in self._before or storage not in self._after):
                return name
        return None

    def finish(self, tensors: Mapping[str, Tensor]) -> Recording:
        """`tensors` are those that `run` was given."""
        if self.trace.failure or not self._launches:
            raise Untunable(self.trace.failure or "it launched no Triton kernel")
        inputs = {label: tensor.untyped_storage() for label, tensor in tensors.items()}
        if self._hidden_result(inputs.values()):
            gc.collect()  # a cycle may be all that holds it
        if name := self._hidden_result(inputs.values()):
            raise Untunable(f"the tensor {name} outlives the call, in a place where the gate cannot check it")
        found = candidates(self.trace, self._launches, self._lasting | {*map(weakref.ref, inputs.values())})
        if unsteady := [name for name in found.required if found.written[name] is None and "maxnreg" not in name]:
            raise Untunable(f"its autotuner chooses several values of {unsteady[0]} in one call")
        (recipe,) = self._blobs.store([memoryview(self._recipe(tensors).dumps())])
        facts = asdict(found)
        written, first = facts.pop("written"), facts.pop("first")
        default = {name: written[name] for name in found.values}
        call = Call(dict(self._ids), **facts, families=sorted(self._families))
        return Recording(recipe, self._storages, self._views, default, first, written, call)

    def _recipe(self, tensors: Mapping[str, Tensor]) -> CallRecipe:
        def among(storages: Collection["weakref.ref[Any]"]) -> list[str]:
            found = (label for label, own in tensors.items() if any(own.untyped_storage() is s() for s in storages))
            return sorted(set(map(argument_of, found)))

        return CallRecipe(
            call=self.code,
            texts=list(self._texts),
            definitions={place: definition.text for place, definition in self.trace.definitions.items()},
            outcomes=tuple(self.trace.root.steady_outcomes().items()),
            launches=self._signatures,
            device=next(iter(tensors.values())).device.type,
            grad_enabled=self._modes[0],
            autocast=self._modes[1],
            draws=self._draws,
            stored=among([reference for _, reference in self._stored]),
            loaded=among(self._loaded),
            applies=bool(self.trace.contexts),
            waiting=self.trace.root.waiting(),
        )


def _argument(name: str, value: Any, flow: Flow, settable: bool) -> Flow:
    """A value that no variable holds is a variable of the launch itself."""
    if flow.label and type(flow.value) is type(value) and flow.value == value:
        return flow
    is_plain = settable and isinstance(value, int | float | str | None)
    return Flow(
        flow.reaching(), measured=flow.measured, value=value if is_plain else None, label=name if is_plain else None
    )


def _derived_by(heuristics: Heuristics, values: Kwargs, steps: Collection[str]) -> Iterator[tuple[str, str, int]]:
    """Each heuristic's argument that changes with one of the `steps`, that step, and whether it grows or falls."""
    for step in sorted({*steps} - dict(heuristics).keys()) if heuristics else ():
        with suppress(Exception):
            few, many = (with_heuristics(heuristics, values | {step: value}) for value in (1, 16 * values[step]))
            yield from ((n, step, 1 if many[n] > few[n] else -1) for n, _ in heuristics if many[n] != few[n])


def _dividing_grid(grid: Any, values: Kwargs, constants: set[str]) -> Iterator[str]:
    """The constants with which a grid that is a function shrinks."""
    for name in sorted(constants) if callable(grid) else ():
        if type(values.get(name)) is int and values[name] > 0:
            with suppress(Exception):
                few, many = ([*map(int, grid(values | {name: value}))] for value in (2 * values[name], 1))
                yield from [name] if few < many else []
