"""A capture as jobs: one for each host function or kernel, hottest first."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from tuner.core.errors import TunerError, choices
from tuner.core.task import text_of
from tuner.formats.capture import Capture, CapturedKernel, Launch, read_capture
from tuner.workload.plan import Job, Request

# Triton's interpreter gives wrong results in these, and says nothing.
_NOT_INTERPRETED = ("bfloat16", "float8")


def capture_jobs(
    folder: Path, name: str | None, arch: str, shapes: Sequence[Request], dtypes: Sequence[str], launches_only: bool
) -> list[Job]:
    """Only recorded data can be tuned, so shapes and dtypes select among the launches."""
    folder = folder.resolve()
    capture = read_capture(folder)
    names = [kernel.name for kernel in capture.units]
    for file in folder.glob("*.toml"):
        if file.stem not in names:
            raise TunerError(f"{file} is the space of no captured kernel; {choices(file.stem, names)}")
    kernels = capture.kernels if name is None else [capture.kernel(name)]
    if launches_only and kernels and kernels[0] in capture.functions:
        raise TunerError(f"{name} is a host function, which --launches-only leaves out; name one of its kernels")
    launches = [(kernel.name, launch) for kernel in kernels for launch in kernel.recorded]
    if name is None and not launches_only:
        launches = _with_functions(capture, {file.stem for file in folder.glob("*.toml")})
    if not launches:
        reasons = (f"; {kernel.name} was left alone: {kernel.launches[0].reason}" for kernel in kernels)
        raise TunerError(f"{folder} has nothing to tune{next(reasons, '')}")
    launches = [pair for pair in launches if _selected(pair[1], shapes, dtypes)]
    if not launches:
        asked = "; ".join([*(text_of(request.shape) for request in shapes), *dtypes])
        raise TunerError(f"{folder} has no launch at {asked}; a capture holds only what its program launched")
    launches = [pair for pair in launches if arch != "cpu" or _interpretable(pair[1])]
    if not launches:
        raise TunerError(f"the launches of {folder} use bfloat16 or fp8, which Triton's interpreter computes wrongly")
    return _jobs(folder, launches)


def has_work(capture: Capture, arch: str) -> bool:
    """Whether a search of it would find a launch to tune."""
    return any(arch != "cpu" or _interpretable(launch) for kernel in capture.kernels for launch in kernel.recorded)


def launch_jobs(folder: Path, function: str, id: object) -> list[Job]:
    """One for each launch of a host function's call. None if that is no host function."""
    capture = read_capture(folder)
    calls = (
        each.call
        for unit in capture.functions
        if unit.name == function
        for each in unit.recorded
        if each.shape["id"] == id
    )
    inside = {launch for call in calls if call for launch in call.launches}
    pairs = [(k.name, each) for k in capture.kernels for each in k.recorded if _id(k, each) in inside]
    return [job for pair in pairs for job in _jobs(folder, [pair])]


def _with_functions(capture: Capture, with_spaces: Collection[str]) -> list[tuple[str, Launch]]:
    """The calls that have tiles to vary, and the launches that a pin of those calls would not serve.

    A space file asks for its kernel or function to be searched.
    """
    asked = {_id(k, launch) for k in capture.kernels if k.name in with_spaces for launch in k.recorded}
    calls = [
        (function, each)
        for function in capture.functions
        for each in function.recorded
        if each.call and (function.name in with_spaces or (each.call.tiles and asked.isdisjoint(each.call.launches)))
    ]
    covered: dict[str, list[int]] = defaultdict(list)
    for _, each in calls:
        for id, count in each.call.launches.items() if each.call else ():
            covered[id].append(count * each.count)

    def is_covered(id: str, launch: Launch) -> bool:
        # Calls of several shapes with one shape of launch differ in a seed or a count, and so will the next.
        return len(covered[id]) == 1 and covered[id][0] >= launch.count and id not in asked

    pairs = calls + [(k, each) for k in capture.kernels for each in k.recorded if not is_covered(_id(k, each), each)]
    totals: dict[str, float] = defaultdict(float)
    for unit, each in pairs:
        totals[unit.name] += each.total_us
    return sorted(((unit.name, each) for unit, each in pairs), key=lambda pair: -totals[pair[0]])


def _id(kernel: CapturedKernel, launch: Launch) -> str:
    return f"{kernel.source}-{launch.shape['id']}"


def _jobs(folder: Path, launches: Sequence[tuple[str, Launch]]) -> list[Job]:
    jobs: dict[str, Job] = {}
    for kernel, launch in launches:
        jobs.setdefault(kernel, Job(f"{folder}:{kernel}")).requests.append(Request(launch.shape, launch.dtype))
    return list(jobs.values())


def _selected(launch: Launch, shapes: Sequence[Request], dtypes: Sequence[str]) -> bool:
    def matches(request: Request) -> bool:
        same = all(str(launch.shape.get(name)) == str(value) for name, value in request.shape.items())
        return same and request.dtype in (None, launch.dtype)

    return (not dtypes or launch.dtype in dtypes) and (not shapes or any(map(matches, shapes)))


def _interpretable(launch: Launch) -> bool:
    views = launch.recording.views.values() if launch.recording else ()
    return not any(view.dtype.startswith(_NOT_INTERPRETED) for view in views)
