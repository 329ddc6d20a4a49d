"""An exported config file as a job: its shapes again, old winners first."""

from pathlib import Path

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError
from tuner.formats.config_file import ConfigFile, read_config_file
from tuner.workload.kernel_target import builtin_kernels
from tuner.workload.plan import Job, Request
from tuner.workload.shapes import distinct, located


def retune_job(path: Path) -> Job:
    file = read_config_file(path)
    with located(path):
        if not file.entries:
            raise TunerError("it has no entries, so there is no shape to tune")
        requests = distinct(Request(entry.shape, dtype_name(entry.dtype), entry.config) for entry in file.entries)
        return Job(_find_template(file, path.resolve()), requests)


def _find_template(file: ConfigFile, path: Path) -> str:
    builtin = builtin_kernels().get(file.kernel)
    if file.template is None:
        if builtin is None:
            raise TunerError(f'it does not say where {file.kernel} is; add "template": "module:{file.kernel}"')
        return builtin
    module, _, name = file.template.rpartition(":")
    if not name or not all(part and "/" not in part for part in module.split(".")):
        raise TunerError(f"its template must be module:name, not {file.template!r:.60}")
    if builtin and builtin.partition(":")[0] == module:
        return builtin
    parts = module.split(".")
    home = path.parent.parent.parent  # of configs/<kernel>/<gpu>.json
    places = [home / f"{parts[-1]}.py", *([home / "__init__.py"] if home.name == parts[-1] else [])]
    places += [Path.cwd() / f"{'/'.join(parts)}.py", Path.cwd().joinpath(*parts, "__init__.py")]
    for place in places:
        if place.is_file():
            return f"{place.resolve()}:{name}"
    return file.template
