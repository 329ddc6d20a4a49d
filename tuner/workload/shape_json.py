"""Shapes as JSON: a list of objects, `{"shapes": [...]}`, or one object after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.files import check_format, check_keys
from tuner.workload.plan import Request
from tuner.workload.shapes import expand, located

FORMAT = 1
_SPACE = re.compile(r"\s*")


class _Object(list[tuple[str, Any]]):
    """An object's pairs, so that a key given twice is seen."""

    def __repr__(self) -> str:
        return "an object"


def json_requests(text: str) -> Iterator[Request]:
    documents, lines = list(_documents(text)), _object_lines(text)
    for document in documents:
        if isinstance(document, _Object) and "shapes" in dict(document):
            next(lines)
            document = _unwrap(document)
        for item in document if type(document) is list else [document]:
            if not isinstance(item, _Object):
                raise TunerError(f'a shape must be an object, such as {{"M": 16, "N": 4096}}, not {item!r:.60}')
            with located(f"line {next(lines)}"):
                for name, value in item:
                    if isinstance(value, _Object):
                        raise TunerError(f"{name} is an object; a shape holds whole numbers, true, false and words")
                requests = expand([(name, value) for name, value in item if (name, value) != ("dtype", None)])
            yield from requests


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=_Object), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, space.end())
        except ValueError as error:
            raise TunerError(f"not valid JSON: {error}") from None
        except RecursionError:
            raise TunerError("it nests too deeply") from None
        yield document


def _unwrap(document: _Object) -> Any:
    data = dict(document)
    if len(data) < len(document):
        raise TunerError("a key of the outer object is given twice")
    check_format("the file", data.pop("format", 1), FORMAT)
    check_keys(data, ["shapes"], "the outer object")
    return data["shapes"]


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object of valid JSON opens."""
    line = 1
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[{\n]', text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            yield line
