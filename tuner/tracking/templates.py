"""Which template a recorded search belongs to, and which template a user means.

Several templates may share a name, and one template may have been searched in several places:

- Two files that both exist are two templates. They share the results that were found for equal hashes.
- A file that is gone has moved, if exactly one file of its module's name was searched since.
- A built-in is one template, wherever it is installed.
"""

import ast
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tuner.core.errors import TunerError, choices
from tuner.core.gpu import Gpu
from tuner.core.result import Origin
from tuner.core.source_hash import same_source
from tuner.core.template import module_name
from tuner.formats.capture import CAPTURED
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel, user_path

if TYPE_CHECKING:
    from tuner.bench.description import Description


class TemplateId(NamedTuple):
    kernel: str
    identity: str  # `module:name`
    file: Path | None  # None for a built-in, or if the file is gone

    @property
    def target(self) -> str:
        """What to type to mean this template."""
        return f"{self.file}:{self.kernel}" if self.file else self.identity

    @property
    def module(self) -> str:
        return self.identity.partition(":")[0]

    @property
    def is_builtin(self) -> bool:
        return builtin_kernels().get(self.kernel, "").partition(":")[0] == self.module

    def loadable(self, typed: str) -> str:
        """The target that a worker loads. `typed` is how the user named the kernel."""
        if self.identity.startswith(CAPTURED):
            raise TunerError(f"{self.kernel} was captured from a program, and exports only as plain config files")
        if self.is_builtin:
            return builtin_kernels()[self.kernel]
        return resolve_kernel(typed, Path()) if ":" in typed else self.target

    def may_be_copy_of(self, other: "TemplateId") -> bool:
        """Whether the names agree. The packages may differ, since they depend on how a file was imported."""
        return (self.kernel, self.module.split(".")[-1]) == (other.kernel, other.module.split(".")[-1])


@dataclass(frozen=True)
class History:
    """The searches of one template, with those of its identical copies."""

    template: TemplateId
    origins: frozenset[Origin]
    current: Origin  # has the hashes that the template is taken to have now
    other_references: frozenset[Origin]  # of copies that have its source, but were gated against another reference


def same_hash(a: str | None, b: str | None) -> bool:
    """Either may be the shorter hash that an earlier version of the tuner recorded."""
    return bool(a and b) and (same_source(a, str(b)) or same_source(b, str(a)))


def reference_of(origin: Origin) -> str | None:
    """None for a captured kernel, which is its own reference, and for the oldest records, which lack this hash."""
    return None if origin.template.startswith(CAPTURED) else origin.reference or None


def same_reference(a: Origin, b: Origin) -> bool:
    """Whether two searches were gated on the same inputs against the same reference."""
    if reference_of(a) and reference_of(b):
        return same_hash(a.reference, b.reference)
    return a.template.startswith(CAPTURED) or a.harness in (b.harness, *b.older_hashes) or b.harness in a.older_hashes


def same_version(a: Origin, b: Origin) -> bool:
    return same_hash(a.source, b.source) and same_reference(a, b)


def describe(target: str) -> "Description":
    """Loads a template in a worker, which takes torch and a few seconds, but no card."""
    from tuner.bench.cards import Card
    from tuner.bench.pool import WorkerPool

    # No space has a table for this architecture, so the template is described as it was declared.
    with WorkerPool(Card(Gpu("no card", capability=1, sms=0, shared_bytes=0), memory_bytes=0)) as pool:
        description: Description = pool.ask("describe", target, False)
    return description


class TemplateIndex:
    def __init__(self, searches: Iterable[tuple[str, Origin]]) -> None:
        """`searches` has the kernel's name and the origin of each run or trial, oldest first."""
        distinct = list(dict.fromkeys(reversed(list(searches))))[::-1]
        recorded = {(kernel, origin): _recorded_id(kernel, origin) for kernel, origin in distinct}
        existing = {template for template in recorded.values() if template.file}
        self.ids: dict[tuple[str, Origin], TemplateId] = {}
        for search, template in recorded.items():
            places = [other for other in existing if other[:2] == template[:2]]
            self.ids[search] = places[0] if len(places) == 1 else template

    def all(self) -> list[History]:
        """Identical copies are listed once, under the one in the working folder if there is one."""
        found: list[History] = []
        for template in sorted(set(self.ids.values()), key=lambda t: (t.file not in _files_near([t]), t.target)):
            history = self._history(template, self._origins(template))
            if not any(h.template.may_be_copy_of(template) and same_version(h.current, history.current) for h in found):
                found.append(history)
        return found

    def find(self, target: str | Origin, warn: Callable[[str], None]) -> History | None:
        """The template that a name, `file.py:name`, `module:name` or origin means; None if it was never searched."""
        if isinstance(target, Origin):
            return self._exactly(target)
        place, colon, name = target.rpartition(":")
        known = set(self.ids.values())
        if named := {template for template in known if template.kernel == target}:
            named = {template for template in named if template.is_builtin} or named
        elif place.endswith(".py"):
            resolved = user_path(place, Path()).resolve()
            if history := self._in_file(resolved, _template_names(resolved).get(name, name), warn):
                return history
        elif colon:
            named = _in_module(place, name, known)
        if not named:
            _check_name(target, {template.kernel for template in known})
            return None
        # Among templates of one name, only its recorded path tells apart the one whose file is gone.
        places = {t._replace(file=t.file or Path(o.file)): t for (_, o), t in self.ids.items() if t in named}
        template, nearby = next(iter(named)), _files_near(places)
        if len(nearby) == 1:
            return self._in_file(nearby.pop(), template.kernel, warn)
        if len(named) > 1:
            listed = ", ".join(sorted(t.target for t in places))
            raise TunerError(f"{len(named)} templates go by {target}; name one of: {listed}")
        return self._history(template, self._origins(template))

    def foreign_sources(self, history: History) -> set[str]:
        """The source hashes that only other templates of this one's name have."""
        named = {origin.source for kernel, origin in self.ids if kernel == history.template.kernel}
        return {source for source in named if not any(same_hash(source, own.source) for own in history.origins)}

    def _origins(self, template: TemplateId) -> list[Origin]:
        return [origin for (_, origin), other in self.ids.items() if other == template]

    def _related(self, template: TemplateId) -> list[Origin]:
        return [origin for (_, origin), other in self.ids.items() if other.may_be_copy_of(template)]

    def _history(self, template: TemplateId, own: list[Origin], current: Origin | None = None) -> History:
        current = current or own[-1]
        of_source = {origin for origin in self._related(template) if same_hash(origin.source, current.source)}
        origins = frozenset(own) | {origin for origin in of_source if same_reference(origin, current)}
        return History(template, origins, current, frozenset(of_source - origins))

    def _exactly(self, origin: Origin) -> History | None:
        """The template that has this identity, file and hashes. The file need not exist."""
        template = _recorded_id(origin.template.rpartition(":")[2], origin)
        if not template.is_builtin:
            template = template._replace(file=Path(origin.file))
        own = [other for _, other in self.ids if (other.template, other.file) == (origin.template, origin.file)]
        history = self._history(template, own, origin)
        return history if history.origins else None

    def _in_file(self, file: Path, kernel: str, warn: Callable[[str], None]) -> History | None:
        """The file is loaded only if the store cannot say which of the recorded versions it holds."""
        here = [t for (_, o), t in self.ids.items() if t.kernel == kernel and file in (t.file, Path(o.file))]
        template = here[-1] if here else TemplateId(kernel, f"{module_name(file)[1]}:{kernel}", None)
        own, exists = self._origins(template), _is_file(file)
        if template.is_builtin or not exists:
            return self._history(template, own) if here else None
        template = template._replace(file=file)  # if it was searched under another path, it has moved here
        history = self._history(template, own) if own else None
        others = [origin for origin in self._related(template) if not history or origin not in history.origins]
        if not others:
            return history
        try:
            loaded = describe(template.target).origin
            if any(same_version(origin, loaded) for origin in own + others):
                return self._history(template, own, loaded)
            problem = f"{file} differs from it"
        except TunerError as error:
            problem = str(error)
        if history is None:
            warn(f"not using the results of {others[-1].file}:{kernel}: {problem}")
        return history


def _recorded_id(kernel: str, origin: Origin) -> TemplateId:
    template = TemplateId(kernel, origin.template, None)
    if template.is_builtin or not _is_file(Path(origin.file)):
        return template
    return template._replace(file=Path(origin.file).resolve())


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises in another user's folder)


def _files_near(templates: Iterable[TemplateId]) -> set[Path]:
    """These templates' files, or their counterparts, in the working folder or else in the nearest folder above it."""
    files = [(t, t.file) for t in templates if t.file and t.file.suffix == ".py" and not t.is_builtin]
    for folder in (Path.cwd(), *Path.cwd().parents)[:-1]:
        found = set()
        for template, file in files:
            tails = (folder.joinpath(*file.parts[start:]) for start in range(1, len(file.parts)))
            if path := next((path for path in tails if path == file or _may_define(path, template)), None):
                found.add(path.resolve())
        if found := set(filter(_is_file, found)):
            return found
    return set()


def _may_define(file: Path, template: TemplateId) -> bool:
    """Judged by its text, so that an unrelated script of the same name is never run."""
    try:
        text = file.read_bytes().decode(errors="replace")
    except OSError:
        return False
    return all(word in text for word in ("tuner", "template", template.kernel))


def _in_module(module: str, name: str, known: set[TemplateId]) -> set[TemplateId]:
    matches = set()
    for template in known:
        renamed = _template_names(template.file) if template.file else {}
        # A package may export what its modules define, as `tuner.kernels:matmul` does.
        if f"{template.module}.".startswith(f"{module}.") and template.kernel == renamed.get(name, name):
            matches.add(template)
    return {template for template in matches if template.module == module} or matches


def _check_name(target: str, searched: set[str]) -> None:
    """Raises for text that cannot name a kernel."""
    if any(mark in target for mark in ":/."):
        resolve_kernel(target, Path())
    elif target not in builtin_kernels():
        kernels = sorted(searched | builtin_kernels().keys())
        raise TunerError(f"no kernel named {target!r} has been searched; {choices(target, kernels)}")


def _template_names(file: Path) -> dict[str, str]:
    """Each function that a decorator renames with a literal `name=`, and that name. The file is not run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}  # whoever loads the file reports this
    return {
        function.name: str(keyword.value.value)
        for function in module.body
        if isinstance(function, ast.FunctionDef)
        for decorator in function.decorator_list
        if isinstance(decorator, ast.Call)
        for keyword in decorator.keywords
        if keyword.arg == "name" and isinstance(keyword.value, ast.Constant)
    }
