"""A capture as jobs: one for each kernel, hottest first."""

from collections.abc import Sequence
from pathlib import Path

from tuner.core.errors import TunerError, choices
from tuner.core.task import text_of
from tuner.formats.capture import Launch, read_capture
from tuner.workload.plan import Job, Request

# Triton's interpreter gives wrong results in these, and says nothing.
_NOT_INTERPRETED = ("bfloat16", "float8")


def capture_jobs(
    folder: Path, name: str | None, arch: str, shapes: Sequence[Request], dtypes: Sequence[str]
) -> list[Job]:
    """Only recorded data can be tuned, so shapes and dtypes select among the launches."""
    folder = folder.resolve()
    capture = read_capture(folder)
    names = [kernel.name for kernel in capture.kernels]
    for file in folder.glob("*.toml"):
        if file.stem not in names:
            raise TunerError(f"{file} is the space of no captured kernel; {choices(file.stem, names)}")
    kernels = capture.kernels if name is None else [capture.kernel(name)]
    launches = [(kernel.name, launch) for kernel in kernels for launch in kernel.recorded]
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
