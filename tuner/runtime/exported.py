"""Finding a template's exported entries for one card."""

import warnings
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.core.space import Space, facts_of
from tuner.core.template import Template
from tuner.formats.config_file import ConfigFile, Entry, config_path, read_config_file


def load_entries(template: Template, gpu: Gpu, config_dir: str | None) -> list[Entry]:
    """The entries of `config_dir`, then those beside the template. Warns of anything that a user should mend."""
    directories = [Path(config_dir).expanduser().resolve()] if config_dir else []
    directories.append(template.file.parent / "configs")
    paths = [config_path(directory, template.name, gpu.name) for directory in dict.fromkeys(directories)]
    files = _read(template, [path for path in paths if path.is_file()])
    if not files and gpu.capability:
        others = [other for path in paths for other in sorted(path.parent.glob("*.json")) if other != path]
        files = [(path, file) for path, file in _read(template, others) if file.arch == gpu.arch][:1]
        for _, file in files:
            _warn(f"{template.name} has no configs for {gpu.name}, so it uses those of {file.gpu}", template)
        if not files:
            _warn(f"{template.name} has no configs for {gpu.name}, so it uses its default", template)
    space = template.space.for_arch(gpu.arch)
    entries = []
    for path, file in files:
        if file.source == template.source:
            usable = [entry for entry in file.entries if _is_sound(entry, space, gpu)]
            if len(usable) < len(file.entries):
                _warn(f"{path} has entries that the rules of {template.name} cannot judge", template)
        else:
            _warn(f"{path} was tuned for other source code of {template.name}", template)
            usable = [entry for entry in file.entries if space.contains(entry.config)]
        entries += usable
    return entries


def _is_sound(entry: Entry, space: Space, gpu: Gpu) -> bool:
    values = {**facts_of(entry.shape, entry.dtype, gpu), **entry.config}
    try:
        for rule in space.rules:
            rule.holds(values)
    except TunerError:
        return False
    return bool(entry.config)


def _read(template: Template, paths: list[Path]) -> list[tuple[Path, ConfigFile]]:
    files = []
    for path in paths:
        try:
            file = read_config_file(path)
        except TunerError as error:
            # A bad file costs speed; it should not take a service down.
            warnings.warn(f"{error}. {template.name} runs without that file.", stacklevel=2)
            continue
        if file.kernel == template.name and not file.is_foreign(template.identity, template.source):
            files.append((path, file))
    return files


def _warn(problem: str, template: Template) -> None:
    warnings.warn(f"{problem}. To tune it: tuner search {template.identity}", stacklevel=3)
