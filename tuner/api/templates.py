"""Hands a template of the calling process to the workers, which load templates by a target's text."""

import pickle
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from tuner.capture.kernel_text import is_shared
from tuner.capture.pickling import CodePickler
from tuner.core.errors import TunerError, summary
from tuner.runtime.kernel import Kernel

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_PICKLING = threading.Lock()  # cloudpickle has one registry for all threads


@contextmanager
def target_of(kernel: object) -> Iterator[str]:
    """A target that names this very template while the block runs.

    An installed template is imported by name. Any other is pickled with its code and the current values of its globals,
    so that the workers need not run the script, notebook or test module again. One that cannot be pickled is imported
    from its file, if it stands at the top level of one.
    """
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", None) or f"{kernel!r:.60}"
        advice = "decorate its host function with @tuner.template, or give tuner.tune `examples=` of its arguments"
        raise TunerError(f"{name} is not a template; {advice}")
    template, variable = kernel.template, _variable_of(kernel)
    if variable and _is_installed(template.function):
        yield f"{template.function.__module__}:{variable}"
        return
    with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        path = Path(folder, "template.pickle")
        importable = variable is not None and template.file.is_file()
        try:
            dump(kernel, template.function, path, importable)
        except Exception as error:  # a user's object may raise anything while it is pickled
            if not importable:
                advice = "define the template at the top level of a file, and import it"
                raise TunerError(f"cannot send {template.name} to the workers ({summary(error)}); {advice}") from None
            path = template.file
        yield f"{path}:{variable if path == template.file else 'template'}"


def _variable_of(kernel: Kernel) -> str | None:
    """The kernel's name at the top level of its module."""
    module = sys.modules.get(kernel.template.function.__module__)
    return next((name for name, value in getattr(module, "__dict__", {}).items() if value is kernel), None)


def _is_installed(function: Any) -> bool:
    file = getattr(sys.modules.get(function.__module__), "__file__", None) or ""
    return function.__module__ != "__main__" and (
        function.__module__.startswith("tuner.") or file.startswith(_INSTALLED)
    )


def dump(value: object, function: object, path: Path, importable: bool = False) -> None:
    """Pickles a value with the user's code in it, and with the classes of the module that defines `function`."""
    module = sys.modules.get(function.__module__) if isinstance(function, FunctionType) else None
    module = None if module and is_shared(module.__name__) else module
    with _PICKLING, ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)  # for its classes
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _TemplatePickler(stack.enter_context(path.open("wb")), importable).dump(value)


class _TemplatePickler(CodePickler):
    def __init__(self, file: Any, importable: bool) -> None:
        super().__init__(file)
        self._importable = importable

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Kernel) and not (_variable_of(value) and _is_installed(value.template.function)):
            for name in ("reach", "source", "harness"):
                vars(value.template).pop(name, None)  # a later cell may have redefined a function or a global
            for name in ("file", "identity", "source", "harness"):
                getattr(value.template, name)  # cached now, since a worker has no source text to compute them from
            # It is built last, because its host function may refer to it.
            return object.__new__, (Kernel,), value.template, None, None, Kernel.__init__
        if isinstance(value, FunctionType) and value.__module__:
            if _is_installed(value):
                return cloudpickle.Pickler.reducer_override(self, value)
            if self._importable and "ops" in value.__code__.co_names and "aten" not in value.__code__.co_names:
                raise pickle.PicklingError("an operator in torch.ops exists only where its module was imported")
        return super().reducer_override(value)
