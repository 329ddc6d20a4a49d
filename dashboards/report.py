"""The report as one page, with its script, style and data inside."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

import tuner
from tuner.analysis.report import Section
from tuner.analysis.verdict import HEADINGS, Verdict
from tuner.core.text import ratio_text, short_name, time_text, value_text
from tuner.core.why import percent, unknowns

from .labels import Labels
from .parameters import parameter_data
from .ranges import range_data
from .rejections import causes
from .shapes import ceilings, rival_names, shape_data
from .tiles import tiles
from .why import explanations

_SCRIPTS = ("plot.js", "shapes.js", "ranges.js", "parameters.js", "picture.js", "main.js")


def render(sections: Sequence[Section], verdicts: Sequence[Verdict] = ()) -> str:
    """Users' text reaches the page only through Jinja's escaping, and the charts only as JSON."""
    folder = files(__package__) / "page"
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"time": time_text, "ratio": ratio_text, "spelled": value_text, "percent": percent}
    environment.filters["short"] = short_name
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string((folder / "report.html").read_text("utf-8")).render(
        sections=list(map(_view, sections)),
        verdicts=verdicts,
        verdict_headings=HEADINGS,
        version=tuner.__version__,
        style=(folder / "report.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((folder / name).read_text("utf-8") for name in _SCRIPTS)],
    )


def _view(section: Section) -> dict[str, object]:
    results, labels = section.results, Labels([result.task for result in section.results])
    task, shapes, rejected = results[0].task, shape_data(section, labels), causes(section, labels)
    return {
        "name": section.name,
        "task": task,
        "common": labels.common,
        "facts": section.facts,
        "notes": section.notes,
        "timings": sorted({result.timing for result in results if result.timing}),
        "tiles": tiles(section, shapes, sum(cause.count for cause in rejected)),
        "causes": rejected,
        "parameters": list(dict.fromkeys(name for result in results for name in result.config or {})),
        "rows": list(zip(results, shapes, strict=True)),
        "explanations": explanations(results, labels),
        "unknowns": list(dict.fromkeys(filter(None, map(unknowns, results)))),
        "charts": {
            "subject": {"kernel": section.name, "gpu": task.gpu, "dtype": task.dtype, "common": labels.common},
            "rivals": rival_names(results),
            "shapes": shapes,
            "ranges": range_data(section.ranges),
            "ceilings": ceilings(results),
            "parameters": parameter_data(section, labels),
        },
    }
