"""Writing the HTML report."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.analysis.report import landscape_sections, store_sections
from tuner.analysis.verdict import stored_verdicts
from tuner.api.observer import Observer
from tuner.api.records import SILENT, latest_results, store_name
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import write_atomically
from tuner.core.result import FORMAT
from tuner.export.configs import output_path
from tuner.formats.landscape import read_landscape
from tuner.tracking.selection import matching_gpus
from tuner.workload.kernel_target import user_path

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf")


def write_report(
    source: str | None, gpu: str | None, output: Path, example: bool = False, observer: Observer = SILENT
) -> dict[str, Any]:
    """Returns what `tuner report --json` prints, as in `write_report("matmul", None, Path("."))["path"]`."""
    path = output_path(output)
    if output.is_dir() or not (output.suffix or output.exists()):
        path = output_path(output / "report.html")
    elif (suffix := path.suffix.lower()) in _PICTURES or (output.exists() and suffix not in (".html", ".htm")):
        raise TunerError(
            f"{output} is no web page; name an .html file or a folder with -o. For a PNG, press the camera on a chart"
        )
    try:
        page = import_module("tuner.dashboards.report")
    except ModuleNotFoundError as error:
        raise TunerError(f"the report needs {error.name}; install it, or copy the store to another machine") from None
    if example:
        if source or gpu:
            raise TunerError("--example takes no kernel, file or --gpu")
        sections = import_module("tuner.dashboards.example").sections()
    elif source and source.lower().endswith((".csv", ".tsv", ".gz")):
        trials = read_landscape(user_path(source, Path()))
        gpus = matching_gpus(gpu, {trial.task.gpu for trial in trials})
        sections = landscape_sections(trial for trial in trials if trial.task.gpu in gpus)
    elif not (sections := store_sections(latest_results(source, gpu, observer), settings.store_dir(), observer.warn)):
        raise TunerError(f"there are no results in {store_name()}; first run: tuner search {source or 'KERNEL'}")
    verdicts = [] if example or source else stored_verdicts(settings.store_dir(), observer.warn)
    verdicts = [each for each in verdicts if any(each.gpu == section.results[0].gpu for section in sections)]
    write_atomically(path, page.render(sections, verdicts).encode(errors="replace"))
    notes = list(dict.fromkeys(f"{section.name}: {text}" for section in sections for text in section.notes))
    shapes = sum(len(section.results) for section in sections)
    return {"format": FORMAT, "path": str(path), "sections": len(sections), "shapes": shapes, "notes": notes}
