"""The names that a file gives its templates, read without running it."""

import ast
import warnings
from pathlib import Path


def template_names(file: Path) -> dict[str, str]:
    """Each function that a decorator renames with a literal `name=`, and that name."""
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
