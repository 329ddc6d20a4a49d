"""The verdicts and the Markdown table of run.py's results."""

from collections import defaultdict
from statistics import geometric_mean, median

# The limits were fixed before the first measurement. Rounding to bfloat16 changes an element by up to 0.004.
_NORM_ERROR, _ELEMENT_ERROR = 0.01, 0.0625
_LEAST_GAIN = 0.97  # a smaller loss counts as noise, which `run.py --control` shows

_HEADINGS = ["Package", "Function", "Shape", "As written, us", "Pinned, us", "Gain", "Error", "What changed"]


def verdict(row: dict) -> str | None:
    """What is the matter with a case, if anything."""
    if any(error["norm"] > _NORM_ERROR or error["element"] > _ELEMENT_ERROR for error in row.get("errors", [])):
        return "wrong"
    if "pinned" not in row:
        return row.get("failure", "not measured")
    return "slower" if _changes(row) and _gain(row) < _LEAST_GAIN else None


def markdown(report: dict) -> str:
    cases = report["cases"]
    rows = [_HEADINGS, ["---"] * 3 + ["---:"] * 4 + ["---"], *(_cells(name, row) for name, row in cases.items())]
    lines = [f"On {report['gpu']}" + ("." if report["on_card"] else ": these are not GPU timings."), ""]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    faults = [f"{name} ({verdict(row)})" for name, row in cases.items() if verdict(row)]
    lines += ["", *_summary(cases), f"Failed, wrong or slower: {', '.join(faults) or 'none'}."]
    lines += ["Seconds: " + ", ".join(f"{stage} {took:.0f}" for stage, took in report["seconds"].items()) + "."]
    return "\n".join(lines) + "\n"


def _summary(cases: dict) -> list[str]:
    """A function with several shapes counts once in the mean."""
    measured = {name: row for name, row in cases.items() if "pinned" in row}
    if not measured:
        return []
    gains = defaultdict(list)
    for name, row in measured.items():
        gains[name.partition(":")[0]].append(_gain(row))
    mean = geometric_mean(map(geometric_mean, gains.values()))
    lines = [f"Geometric mean of {len(gains)} functions: {mean:.3f}x."]
    for key, when in (("host_us", "in a row"), ("cold_host_us", "after a wait")):
        own = median(row["written"][key] for row in measured.values())
        added = [row["pinned"][key] - row["written"][key] for row in measured.values()]
        lines.append(
            f"Host time of calls {when}: {own:.0f} us; pinning adds {median(added):.0f}, at most {max(added):.0f}."
        )
    return lines


def _cells(name: str, row: dict) -> list[str]:
    cells = [row["package"], f"`{name.partition(':')[0]}`", row["shape"]]
    if "pinned" not in row:
        return [*cells, "", "", "", "", verdict(row)]
    cells += [f"{row[side]['gpu_us']:.1f}" for side in ("written", "pinned")]
    error = max(error["norm"] for error in row["errors"])
    notes = [
        ", ".join(_changes(row)) or "nothing",
        "kernels alone, as it waits for the card" * row["written"]["waits"],
        verdict(row),
    ]
    return [*cells, f"{_gain(row):.2f}x", f"{error:.0e}" if error else "0", "; ".join(filter(None, notes))]


def _gain(row: dict) -> float:
    return row["written"]["gpu_us"] / row["pinned"]["gpu_us"]


def _changes(row: dict) -> list[str]:
    """How the binaries that ran pinned differ from those that ran as written."""
    before, after = (row[side]["launches"] for side in ("written", "pinned"))
    kernels = [[launch["kernel"] for launch in launches] for launches in (before, after)]
    if kernels[0] != kernels[1]:
        return [f"launches {' and '.join(kernels[1])}"]
    grids = ["the grid"] if any(old["grid"] != new["grid"] for old, new in zip(before, after, strict=True)) else []
    settings = [
        f"{name} {old['settings'].get(name)} → {value}"
        for old, new in zip(before, after, strict=True)
        for name, value in new["settings"].items()
        if old["settings"].get(name) != value
    ]
    return settings or grids
