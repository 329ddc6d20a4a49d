"""`tuner.tune` and `tuner.check`: the API for Python callers, with progress and tables in a terminal or a notebook."""

import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tuner.api.capture import write_changes
from tuner.api.options import Shapes
from tuner.api.tune import SearchOptions
from tuner.api.tune import tune as search
from tuner.bench.workers.client import WORKER_VARIABLE, ForkServer
from tuner.cli.render import table
from tuner.cli.render.console import in_notebook
from tuner.cli.render.progress import Progress
from tuner.cli.render.ranges import result_lines
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.result import Result

if TYPE_CHECKING:
    from optuna import Study
    from optuna.samplers import BaseSampler

    from tuner.api.scheduling import KernelOutcome

Target = Callable[..., Any] | str | os.PathLike[str]


class Results(Sequence[Result]):
    """One result for each shape and dtype, in the order asked for. It prints as a table.

    A result's attributes are the keys of `--json`, such as `shape`, `config`, `latency_us` and `rejected`.
    """

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = list(results)

    @property
    def ok(self) -> bool:
        """Whether every shape has a winner, or passed its check."""
        return all(result.status == "ok" for result in self._results)

    def __bool__(self) -> bool:
        return self.ok  # or `assert tuner.check(...)` could never fail

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __repr__(self) -> str:
        return table.results_text(self._results)

    def _repr_html_(self) -> str:
        return table.results_html(self._results)


class SearchResults(Results):
    """What `tuner.tune` found. `studies` holds the `optuna.Study` behind each result, in the same order.

    `ranges` has a result for each range, with its learned `choice`. Those of its shapes that were searched in full are
    among the other results.
    For a plain function or a capture, `changes` says as a Markdown table what to change in the source.
    """

    def __init__(self, target: Target | None, kernels: Sequence["KernelOutcome"]) -> None:
        super().__init__(result for kernel in kernels for result in kernel.results)
        self.studies: list[Study] = [kernel.studies[result.task] for kernel in kernels for result in kernel.results]
        self.ranges = [result for kernel in kernels for result in kernel.ranges]
        self.changes = write_changes(os.fspath(target), self)[0] if isinstance(target, str | os.PathLike) else ""
        self._target, self._store = target, settings.store_dir()
        self._winners = [kernel.description for kernel in kernels if any(r.status == "ok" for r in kernel.results)]

    @property
    def ok(self) -> bool:
        """Whether every shape has a winner, and every range a choice."""
        return super().ok and all(result.status == "ok" for result in self.ranges)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *result_lines(self.ranges)])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(f"<p>{escape(line)}</p>" for line in result_lines(self.ranges))

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        format: str | None = None,
        max_configs: int | None = None,
        replace: bool = False,
        allow_unwell: bool = False,
    ) -> list[Path]:
        """Writes the recorded winners of these kernels as `tuner export -o OUTPUT` does, and returns the files.

        Kernels in this process read the new files at their next call. With no `output`, the files go where the
        kernel looks for them: $TUNER_CONFIG_DIR, else `configs` beside the template or the notebook.

        Example:
            >>> tuner.tune(softmax, shapes=[{"M": 16, "N": 1003}]).export()
            [PosixPath('/project/configs/softmax/NVIDIA_H100_80GB_HBM3.json')]
        """
        from tuner.api.export import export_kernel

        if not self._winners:
            raise TunerError("there is nothing to export: no shape has a winner")
        paths: list[Path] = []
        with _Display() as display, _target_text(self._target if callable(self._target) else None) as own:
            for description in {each.origin.template: each for each in self._winners}.values():
                done = export_kernel(
                    _in_this_pickle(description.target, own),
                    output=None if output is None else Path(output),
                    format=format,
                    max_configs=max_configs,
                    replace=replace,
                    allow_unwell=allow_unwell,
                    origin=description.origin,
                    goal=description.origin.goal,
                    store=self._store,
                    observer=display,
                )
                paths += done.paths
                if done.hint:
                    display.note(done.hint)
        if runtime := sys.modules.get("tuner.runtime.kernel"):
            runtime.forget_configs()
        return paths


def tune(
    target: Target | None = None,
    *,
    shapes: Shapes = None,
    dtypes: Any = None,
    gpu: str = "auto",
    trials: int | None = None,
    time: str | float | None = None,
    exhaustive: bool = False,
    max_configs: int | None = None,
    sampler: "str | BaseSampler" = "surrogate",
    seed: int = 0,
    timeout: float | None = None,
    jobs: int | None = None,
    devices: str | Iterable[int] | None = None,
    cluster: str | None = None,
    model: str | os.PathLike[str] | None = None,
    tp: int | None = None,
    tokens: str | int | Iterable[int] | None = None,
    projections: str | None = None,
    engine: str | None = None,
    ep: int | None = None,
    routing: str | None = None,
    timing: str | None = None,
    objective: str | None = None,
    bitwise: bool | None = None,
    launches_only: bool = False,
    examples: Sequence[Sequence[Any] | Mapping[str, Any]] | None = None,
    space: Mapping[str, Iterable[Any]] | None = None,
    reference: Callable[..., Any] | None = None,
) -> SearchResults:
    """Finds the fastest correct config for each shape, and records it, as `tuner search` does.

    Args:
        target: a template, a plain function, or any text that the command takes, such as "matmul" or "study.toml".
        shapes: dicts of dimensions, in which a list of values gives a shape for each, and "1..8192" is a range;
            or the path of a shape file.
        dtypes: names or torch dtypes. With no `shapes` or `dtypes`, the template's own are tuned.
        gpu: the card to insist on, such as "h100"; "auto"; "all", for every kind; or "cpu" for Triton's interpreter.
        trials: the configs to try for each shape. With no budget, the search stops when more trials stop paying.
        time: a budget for the whole call, in seconds or as "2m".
        exhaustive: tries every config.
        max_configs: the most configs that may cover the ranges.
        sampler: "surrogate", the name of one of Optuna's such as "tpe", or any `optuna.samplers.BaseSampler`.
        seed: seeds the inputs, and a sampler that is given by name.
        timeout: the seconds that one run of one config may take.
        jobs: the number of compiling processes.
        devices: the cards of this machine to use together, or "all".
        cluster: the address of a Dask scheduler whose workers' cards to use.
        model: a Hugging Face `config.json`, whose operators give the kernels and shapes.
        tp: the model's tensor-parallel size.
        tokens: the model's numbers of tokens in a step.
        projections: the model's linear layers: `fused` as engines run them, `separate` as Transformers does, or `both`.
        engine: "vllm" or "sglang", to tune the model on that engine's own kernels.
        ep: the engine's expert-parallel size.
        routing: how the engine's tokens choose experts: "even" (the default) or "skewed".
        timing: how the kernel will run: "cold" (the default), "warm" in a CUDA graph, or "sustained" under steady load.
        objective: "time" (the default), or "energy", which chooses by joules under sustained load.
        bitwise: admits only configs whose results equal the default's bit for bit.
        launches_only: of a capture, tunes the launches alone, and leaves the host functions as they are written.
        examples: for a plain function, the calls to tune: each a tuple of arguments or a dict of keywords.
        space: for a plain function, the values of its variables and launches' keywords. Otherwise they are found.
        reference: for a plain function, what computes the right results. Otherwise the function as it is written.

    Raises:
        TunerError: for bad input. A shape with no winner does not raise; its result has `status == "failed"`.

    Example:
        >>> results = tuner.tune(softmax, shapes=[{"M": 16, "N": 1003}], dtypes=["float32"], trials=20)
        >>> results[0].config
        {'BLOCK': 1024, 'num_warps': 4}
        >>> results.export()
        >>> results = tuner.tune(attention, examples=[(q, k, v)], space={"BLOCK_M": [32, 64], "num_warps": [4, 8]})
        >>> print(results.changes)
        >>> tuner.pin()
    """
    given = SearchOptions(**{name: value for name, value in locals().items() if name in SearchOptions.__annotations__})
    if examples is not None:
        _refuse_in_worker()
        target = _Examples(target, examples, space, reference, given)
    elif space is not None or reference is not None:
        raise TunerError("`space` and `reference` are for a plain function, which needs `examples` of its arguments")
    with _Display() as display, _target_text(target) as text:
        for line in target.warnings if isinstance(target, _Examples) else ():
            display.warn(line)
        outcome = search(text, given, display)
    if outcome.error:
        raise outcome.error
    return SearchResults(target, outcome.kernels)


def check(
    target: Target,
    *,
    shapes: Shapes = None,
    dtypes: Any = None,
    gpu: str = "auto",
    exhaustive: bool = False,
    seed: int = 0,
    timeout: float | None = None,
    jobs: int | None = None,
) -> Results:
    """Runs the full gate on the config that a call would use, or with `exhaustive` on all, as `tuner check` does.

    Nothing is timed or stored. The arguments are those of `tuner.tune`.

    Example:
        >>> def test_softmax():
        ...     assert tuner.check(softmax, shapes=[{"M": 3, "N": 1003}], exhaustive=True).ok
    """
    from tuner.api.check import check as run_gate

    with _Display() as display, _target_text(target) as text:
        if text is None:
            raise TunerError("name a template to check")
        return Results(run_gate(text, gpu, shapes, dtypes, exhaustive, seed, timeout, jobs, display))


def _in_this_pickle(target: str, own: str | None) -> str:
    """A search's target, for use after it. The pickle that it named is gone, and `own` names a new one."""
    place, _, name = target.rpartition(":")
    return f"{own.rpartition(':')[0]}:{name}" if own and place.endswith(".pickle") else target


class _Examples(os.PathLike[str]):
    """A capture of a plain function, as a target. It lasts as long as the results that refer to it."""

    def __init__(self, function: Any, examples: Any, space: Any, reference: Any, given: SearchOptions) -> None:
        if given.shapes or given.dtypes or given.model or given.launches_only:
            raise TunerError("`examples` give the shapes and dtypes; leave out shapes, dtypes, model and launches_only")
        from tuner.api.capture import varied_despite_meaning
        from tuner.api.functions import capture_function

        folder = tempfile.mkdtemp(prefix="tuner-")
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        try:
            self._text = capture_function(function, examples, space, reference, Path(folder))
            self.warnings = list(varied_despite_meaning(self._text, space or ()))
        except BaseException:
            remove()
            raise

    def __fspath__(self) -> str:
        return self._text


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _refuse_in_worker() -> None:
    if WORKER_VARIABLE in os.environ:  # each worker would start workers of its own
        raise TunerError('it tunes or checks while it is imported; put that call under `if __name__ == "__main__":`')


def _target_text(target: Target | None) -> AbstractContextManager[str | None]:
    _refuse_in_worker()
    ForkServer.keep_idle = True
    if target is None or isinstance(target, str | os.PathLike):
        return nullcontext(None if target is None else os.fspath(target))
    from tuner.api.templates import target_of

    return target_of(target)


class _Display(Progress):
    """Shows progress only to a person who is watching. Warnings are Python's own, so that a program can filter them."""

    def note(self, text: str) -> None:
        if sys.stderr.isatty() or in_notebook():
            super().note(text)

    def warn(self, text: str) -> None:
        warnings.warn(f"tuner: {text}", stacklevel=1)
