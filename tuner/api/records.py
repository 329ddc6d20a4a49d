"""Looking at recorded results: what `tuner show`, `tuner compare` and `tuner ui` do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tuner.analysis.compare import Comparison, changes, read_side
from tuner.api.observer import Observer
from tuner.api.options import tolerance_of
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.search.journal import FILE_NAME
from tuner.tracking.address import Address
from tuner.tracking.reader import read_runs
from tuner.tracking.selection import LatestRuns, Selection
from tuner.tracking.templates import TemplateId
from tuner.tracking.ui import Server, links, prepare_store

SILENT = Observer()


def store_name(store: Path | None = None) -> str:
    return str(Address.of(store or settings.store_dir()))


def latest_results(kernel: str | None = None, gpu: str | None = None, observer: Observer = SILENT) -> list[LatestRuns]:
    """The current runs of each template and GPU, as in `latest_results("matmul", "h100")[0].runs`."""
    return Selection(read_runs(settings.store_dir(), observer.warn), kernel, observer.warn).latest(gpu)


def last_searched(gpu: str | None = None) -> list[str]:
    """The templates that the newest search tuned, as the commands name them. `gpu` means the newest search there."""
    runs = read_runs(settings.store_dir(), SILENT.warn)  # whoever reads these templates' results gives the warnings
    found = Selection(runs, None, SILENT.warn).latest(gpu)
    if not (current := [run for latest in found for run in latest.runs]):
        raise TunerError(f"there are no results in {store_name()}; first run: tuner search KERNEL")
    search = max(current, key=lambda run: run.id).search_id
    tuned = dict.fromkeys(latest.template for latest in found if any(run.search_id == search for run in latest.runs))
    return _names(tuned, Selection(runs, None, SILENT.warn).latest() if gpu else found)


def called_by_backward(kernel: str, gpu: str | None = None) -> list[str]:
    """The other templates with results that this one's backward pass calls, as the commands name them."""
    runs = read_runs(settings.store_dir(), SILENT.warn)
    if not any(run.result.backward for run in runs):
        return []
    own = [run for latest in Selection(runs, kernel, SILENT.warn).latest(gpu) for run in latest.runs]
    searches, everything = {run.search_id for run in own}, Selection(runs, None, SILENT.warn).latest()
    called = []
    for identity in dict.fromkeys(name for run in own for name in run.result.backward if name != run.origin.template):
        # Two files may have one module name. The one that was searched together with the kernel is meant.
        files = {run.origin.file for run in runs if run.origin.template == identity and run.search_id in searches}
        alike = [latest for latest in everything if latest.template.identity == identity]
        called += [latest.template for latest in alike if latest.origin.file in files] or [a.template for a in alike]
    return _names(dict.fromkeys(called), everything)


def _names(templates: Iterable[TemplateId], everything: list[LatestRuns]) -> list[str]:
    counts = Counter(template.kernel for template in {latest.template for latest in everything})
    return [template.kernel if counts[template.kernel] == 1 else template.target for template in templates]


def compare_results(
    a: str, b: str, kernel: str | None = None, observer: Observer = SILENT, tolerance: str | float | None = None
) -> Comparison:
    """Compares config files, GPUs, searches or Triton versions, as in `compare_results("3.6", "3.8").regressions`."""
    share = tolerance_of(tolerance) or 0.0
    stored = cache(lambda superseded: read_runs(settings.store_dir(), observer.warn, superseded))
    old, new = (read_side(text, kernel, stored, observer.warn) for text in (a, b))
    return Comparison(old, new, changes(old, new), share)


@contextmanager
def open_ui(
    port: int | None = None, observer: Observer = SILENT
) -> Iterator[tuple[dict[str, str], Path, Server | None]]:
    """Gives the links into MLflow's UI, the journal's path, and the server if one had to be started."""
    store = settings.store_dir()
    address, runs = Address.of(store), read_runs(store, observer.warn)
    if not runs:
        raise TunerError(f"there are no results in {address} yet; first run: tuner search KERNEL")
    experiment = prepare_store(store, runs)
    if address.uri.startswith(("http://", "https://")):
        observer.note(
            'MLFLOW_TRACKING_URI names a server, which has its own UI. If it offers "Override saved view", press that '
            "once, or the columns will be gone after a reload."
        )
        yield links(str(address).rstrip("/"), experiment, runs), store / FILE_NAME, None
        return
    with Server(address, port) as server:
        observer.note(f"Starting MLflow on {address}")
        server.wait_until_ready()
        yield links(server.url, experiment, runs), store / FILE_NAME, server
