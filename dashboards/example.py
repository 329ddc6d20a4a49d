"""A search on an H100 and one on an H200, for those who have no GPU. To record them again, from a store of only those:

tuner export matmul --format landscape -o dashboards/example.csv.gz
tuner show matmul --json > dashboards/example.json
"""

import json
from dataclasses import replace
from pathlib import Path

from tuner.analysis.report import Section, landscape_sections
from tuner.formats.landscape import read_landscape
from tuner.tracking.run import result_from_json


def sections() -> list[Section]:
    """A landscape holds no finals or ceilings, so the search's own results replace those drawn from it."""
    folder = Path(__file__).parent
    shown = json.loads((folder / "example.json").read_bytes())["results"]
    recorded = {result.task: result for result in map(result_from_json, shown)}
    facts = {"Triton": shown[0]["triton"]}
    return [
        replace(section, results=[recorded[result.task] for result in section.results], facts=facts, notes=[])
        for section in landscape_sections(read_landscape(folder / "example.csv.gz"))
    ]
