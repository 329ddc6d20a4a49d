"""A file of shapes. Its contents, not its name, say whether it is JSON or a table."""

from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.workload.plan import Request
from tuner.workload.shape_json import json_requests
from tuner.workload.shape_table import table_requests
from tuner.workload.shapes import distinct, located

MAX_BYTES = 2**20


def read_shape_file(path: Path) -> list[Request]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise TunerError(f"{path} is a workbook; save the sheet as CSV")
    text = read_text(path, MAX_BYTES)
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "[{", "[\n"))
    with located(path):
        requests = distinct(json_requests(text) if is_json else table_requests(text))
    if not requests:
        raise TunerError(f"{path} holds no shapes")
    return requests
