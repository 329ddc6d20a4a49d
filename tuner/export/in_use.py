"""The config files that a card would read, given a file, a folder or a kernel."""

from pathlib import Path
from typing import NamedTuple

from tuner.bench.description import Description
from tuner.bench.workshop import Workshop
from tuner.capture.pins import stored_path
from tuner.core import settings
from tuner.core.capture_file import split_target
from tuner.core.config_file import ConfigFile, config_path, read_config_file
from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.workload.kernel_target import user_path
from tuner.workload.retune import retune_job
from tuner.workload.targets import read_plan


class InUse(NamedTuple):
    path: Path
    file: ConfigFile
    target: str  # its template


def files_in_use(shop: Workshop, target: str | None) -> list[InUse]:
    """With no target, those of `$TUNER_CONFIG_DIR`, or else of `./configs`."""
    gpu, place = shop.card.gpu, user_path(target or settings.config_dir() or "configs", Path())
    if target and target.lower().endswith(".json"):
        file = read_config_file(place)
        if not _for_card([(place, file)], gpu):
            raise TunerError(
                f"{place} is for {file.gpu}, and {gpu.name} would never read it. "
                f"Verify it on such a card, or gate it here without timing: tuner check {place}"
            )
        return [InUse(place, file, retune_job(place).target)]
    if target is None or (
        place.is_dir() and not split_target(target) and ("/" in target or any(place.glob("*/*.json")))
    ):
        folders = [place, *sorted(place.glob("*/"))]
        files = [pair for folder in folders for pair in _for_card(_read(folder), gpu) if pair[1].entries]
        found = [InUse(path, file, retune_job(path).target) for path, file in files]
        missing = f"{place} has no config file for {gpu.name}; name a file, a folder or a kernel"
    else:
        jobs = read_plan(target, gpu.arch, [], None, []).jobs
        found = [each for name in dict.fromkeys(job.target for job in jobs) for each in _of_kernel(shop, name)]
        missing = f"{target} has no exported configs for {gpu.name}; export some, or set TUNER_CONFIG_DIR"
    if not found:
        raise TunerError(missing)
    return found


def _of_kernel(shop: Workshop, target: str) -> list[InUse]:
    description: Description = shop.ask("describe", target)
    origin, chosen = description.origin, settings.config_dir()
    directories = [*([user_path(chosen, Path()).resolve()] if chosen else []), Path(origin.file).parent / "configs"]
    folders = [config_path(directory, description.name, "").parent for directory in dict.fromkeys(directories)]
    if description.captured:
        folders.append(stored_path(description.name, origin.source, "").parent)
    files = [
        (path, file)
        for folder in folders
        for path, file in _read(folder)
        if file.entries and file.kernel == description.name and not file.is_foreign(origin.template, origin.source)
    ]
    return [InUse(path, file, target) for path, file in _for_card(files, shop.card.gpu)]


def _read(folder: Path) -> list[tuple[Path, ConfigFile]]:
    return [(path, read_config_file(path)) for path in sorted(folder.glob("*.json"))]


def _for_card(files: list[tuple[Path, ConfigFile]], gpu: Gpu) -> list[tuple[Path, ConfigFile]]:
    """As the runtime chooses: the card's own, or else one for its architecture."""
    own = [(path, file) for path, file in files if file.gpu == gpu.name]
    return own or [(path, file) for path, file in files if file.arch == gpu.arch][:1]
