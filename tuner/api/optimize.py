"""`tuner optimize`: captures a program, searches its kernels, and keeps the pins that win inside it."""

import hashlib
import json
import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from tuner.analysis.proof import PinVerdict, needs_second_run, prove
from tuner.analysis.verdict import FILE_NAME, PROGRAMS, Verdict
from tuner.api.capture import capture_program, reasons_of
from tuner.api.observer import Observer
from tuner.api.program_pins import ProgramPins
from tuner.api.tune import SearchOptions, tune
from tuner.bench.cards import choose_card
from tuner.bench.workers.client import ForkServer
from tuner.capture.event_log import read_events
from tuner.capture.pin.files import store_folder
from tuner.capture.proof.trace import Window
from tuner.capture.session import HOOK_ADVICE, Session, handling_signals
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import write_atomically
from tuner.core.goal import Goal
from tuner.core.text import short_name
from tuner.export.configs import output_path
from tuner.formats.capture import Capture, shape_text
from tuner.tracking.recorder import Recorder
from tuner.workload.capture_target import has_work
from tuner.workload.plan import parse_duration

_USUAL_TIME = "2m"  # for the search on a card
_MAX_BYTES, _MAX_SHAPES = 8 * 2**30, 16


@dataclass
class _Stop(Exception):
    """The program or the search failed, or the user ended it."""

    exit_code: int
    note: str
    by_user: bool = False


def optimize(
    command: Sequence[str], given: SearchOptions, duration: str | None, summary: Path | None, observer: Observer
) -> Verdict:
    """Runs the program two or three times. `duration` ends each run that long after its first launch.

    A program or a search that fails, and Ctrl-C, give a verdict that says so. Only bad input raises `TunerError`.

    Example:
        >>> verdict = optimize(["python", "train.py"], SearchOptions(time="90s"), "30s", None, Observer())
        >>> verdict.findings[0]
    """
    seconds = None if duration is None else parse_duration(duration)
    if given.time is not None:
        parse_duration(str(given.time))
    summary = summary and _summary_path(summary)
    run = _Optimization(command, given, seconds, observer)
    received: list[int] = []
    try:
        with _ending_as_by_ctrl_c(received):
            run.run()
    except (_Stop, KeyboardInterrupt) as raised:
        stop = raised if isinstance(raised, _Stop) else _interrupted(next(iter(received), signal.SIGINT))
        run.verdict.status, run.verdict.exit_code = "interrupted" if stop.by_user else "failed", stop.exit_code
        run.verdict.notes.insert(0, stop.note)
    if summary:
        write_atomically(summary, _encoded(run.verdict))
    return run.verdict


class _Optimization:
    def __init__(self, command: Sequence[str], given: SearchOptions, seconds: float | None, observer: Observer) -> None:
        self._command, self._given, self._seconds, self._observer = command, given, seconds, observer
        self._gpu, self._goal = choose_card(given.gpu).gpu, Goal.named_in(vars(given))
        if not self._gpu.capability:
            self._goal.check_on_interpreter()
        self._variables = {} if self._gpu.capability else {"TRITON_INTERPRET": "1"}
        self._folder = _capture_folder(command)
        self.verdict = Verdict(_name_of(command), self._gpu.name, goal=str(self._goal))

    def run(self) -> None:
        until = (
            "to its end. If it has none, give --for 60s"
            if self._seconds is None
            else f"until {self._seconds:g} s after its first launch, and then ends as by Ctrl-C, maybe with a traceback"
        )
        self._observer.note(
            "tuner: this runs the program more than once: to capture its kernels, and after the search to time the "
            f"pins in it (twice, if it uses CUDA graphs). Each run goes on {until}."
        )
        ForkServer.prestart(self._given.gpu)  # it imports torch for the search while the program runs
        with self._stage("capture", "capturing the program's kernels"):
            capture = self._capture()
        if not has_work(capture, self._gpu.arch):
            self.verdict.notes += _why_no_work(capture)
            return
        (self._folder / FILE_NAME).unlink(missing_ok=True)  # the pins that it judged are about to be replaced
        with self._stage("search", "searching"):
            self._search()
        recorder = Recorder(settings.store_dir())  # it opens MLflow's store while the program starts
        try:
            with self._stage("proof", "timing the pins inside the program"):
                self._prove(ProgramPins(capture, self._gpu.name))
            self._record(recorder)
        finally:
            if undelivered := recorder.close():
                self._observer.warn(undelivered)

    @contextmanager
    def _stage(self, name: str, doing: str) -> Iterator[None]:
        self._observer.note(f"tuner: {doing}")
        began = time.monotonic()
        try:
            yield
        finally:
            self.verdict.seconds[name] = round(time.monotonic() - began, 1)

    def _capture(self) -> Capture:
        """Anew each time, since the program may have changed. The journal's trials still serve.

        The authors' autotuners run only for a bitwise search, whose standard is the config that they choose.
        """
        options = self._given.launches_only, self._seconds, self._variables
        with _rewinding_stdin():
            result = capture_program(
                self._command, self._folder, _MAX_BYTES, _MAX_SHAPES, *options, autotune=self._goal.bitwise
            )
        self.verdict.capture = str(self._folder) if result.written else None
        if result.stopped_by:
            raise _interrupted(result.stopped_by)
        if result.exit_code:
            raise _Stop(
                result.exit_code, f"The program failed with exit code {result.exit_code}, so nothing was tuned."
            )
        return result.capture

    def _search(self) -> None:
        given = self._given
        if given.time is None and given.trials is None and self._gpu.capability:
            given = replace(given, time=_USUAL_TIME)
        try:
            with self._observer.searching():
                outcome = tune(str(self._folder), given, self._observer, may_skip=True)
            if outcome.error:
                raise outcome.error
        except TunerError as error:
            raise _Stop(2, f"The search failed: {error}") from None
        failed = [result for result in outcome.results if result.status != "ok"]
        counts = {"shapes": len(outcome.results), "failed": len(failed), "trials": outcome.new_trials}
        self.verdict.search = counts | {"reused": sum(result.reused for result in outcome.results)}
        if failed:
            self.verdict.notes.append(
                f"{len(failed)} of {len(outcome.results)} shapes could not be tuned, "
                f"such as {failed[0].kernel}: {failed[0].reason}"
            )
        if skipped := sum(kernel.skipped for kernel in outcome.kernels):
            self.verdict.notes.append(f"The search ran out of time before the {skipped} kernels with the least to win.")

    def _prove(self, pins: ProgramPins) -> None:
        try:
            windows = self._trace(pins, reverse=False)
            if needs_second_run(windows):
                self._observer.note("tuner: once more, with the other config of each launch in its CUDA graphs")
                windows += self._trace(pins, reverse=True)
        except _Stop as stop:
            if not stop.by_user:
                self.verdict.proof = replace(self.verdict.proof, pins=pins.drop_all())
            raise
        by_time = self._goal.objective == "time"
        proof = self.verdict.proof = prove(pins.compared, windows, may_drop=by_time)
        pins.keep_only(proof.pins)
        self.verdict.autotuners_pinned = pins.autotuners
        outcomes = {pin.outcome for pin in proof.pins}
        if outcomes - {"dropped"}:
            self.verdict.status = (
                "faster" if any(p.launches and p.outcome == "proven" for p in proof.pins) else "unproven"
            )
        self.verdict.notes = list(dict.fromkeys(self.verdict.notes))
        if overridden := pins.overridden:
            self.verdict.notes.append(
                f"$TUNER_CONFIG_DIR has other pins for {len(overridden)} of the kernels, such as "
                f"{short_name(overridden[0])}, and tuner run takes those first. Unset it, or export the capture again."
            )
        if not by_time:
            self.verdict.notes.append("Energy is not measured inside the program, so no pin was dropped.")

    def _trace(self, pins: ProgramPins, reverse: bool) -> list[Window]:
        prover = {"folders": [str(store_folder())], "compared": list(pins.compared), "reverse": reverse}
        with Session(self._seconds, self._variables, pins=prover, proof=True) as session, _rewinding_stdin():
            code = session.run(self._command)
            events = [event for event, _ in read_events(session.folder)]
        if session.stopped_by:
            raise _interrupted(session.stopped_by)
        if code:
            raise _Stop(
                code,
                f"The program failed with exit code {code} when it ran again with the pins, so they were dropped. "
                "It may need its authors' exact results (try --bitwise), or be unable to run twice.",
            )
        if unseen := {event["source"] for event in events if "miss" in event} - pins.sources:
            advice = "" if self._seconds is None else " A longer --for may reach them."
            self.verdict.notes.append(f"{len(unseen)} kernels ran that the capture had not seen.{advice}")
        hit = {f"{event['source']}-{event['hit']}" for event in events if "hit" in event}
        if hit or any("miss" in event for event in events):
            self.verdict.notes += _on_absent([pin for name, pin in pins.compared.items() if name not in hit])
        windows = [Window(**event["window"]) for event in events if "window" in event]
        if errors := [event["trace_error"] for event in events if "trace_error" in event]:
            self.verdict.notes.append(f"{len(errors)} of the traces were lost: {errors[0]}")
        elif not windows:
            self.verdict.notes.append("The program left no trace: it launched no kernel this time, or was cut short.")
        return windows

    def _record(self, recorder: Recorder) -> None:
        verdict = self.verdict
        write_atomically(self._folder / FILE_NAME, _encoded(verdict))
        tags = {"program": verdict.program, "gpu": verdict.gpu, "status": verdict.status, "goal": verdict.goal}
        tags |= {"verdict": " ".join(verdict.findings), "pins": "\n".join(" | ".join(row) for row in verdict.rows)}
        recorder.record_program(f"{verdict.program} on {verdict.gpu}", verdict.metrics, tags)


def _interrupted(number: int) -> _Stop:
    note = "Interrupted. Finished trials and the pins so far are kept, though unproven, and the same command resumes."
    return _Stop(128 + number, note, by_user=True)


def _on_absent(pins: Sequence[PinVerdict]) -> Iterator[str]:
    """A sentence on the pins whose shapes the program did not launch in the proof."""
    for pin in pins[:1]:
        shape = short_name(shape_text(pin.shape))
        yield (
            f"{len(pins)} of the pins were not launched when the program ran again, such as {short_name(pin.kernel)} "
            f"at {shape}. If a size or a seed changes from run to run, its launches take a config from "
            "the nearest tuned shape."
        )


def _ending_as_by_ctrl_c(received: list[int]) -> AbstractContextManager[None]:
    """For SIGTERM, as a job's time limit sends it, and for the SIGHUP of a closed terminal."""

    def end(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    unhandled = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    return handling_signals(unhandled, end)


def _why_no_work(capture: Capture) -> list[str]:
    if not capture.kernels:
        return [
            "The program launched no Triton kernel. torch.compile makes some of a model that has none.",
            HOOK_ADVICE,
        ]
    return [*reasons_of(capture.kernels)][:8] or ["Triton's interpreter computes bfloat16 and fp8 wrongly."]


def _summary_path(typed: Path) -> Path:
    """Checked before the program runs, and not minutes later."""
    path = output_path(typed.expanduser())
    nearest = next(folder for folder in path.parents if folder.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise TunerError(f"cannot write the summary {typed}: it must be a file in a folder that can be written to")
    if path.exists() and path.suffix.lower() != ".json":
        raise TunerError(f"{typed} exists and is no .json file, so it was left alone")
    return path


def _name_of(command: Sequence[str]) -> str:
    """The script or the module that the command runs, or else its first word."""
    scripts = (word for word in command if word.endswith(".py") and os.path.isfile(word))  # noqa: PTH113 (never raises)
    modules = (after for word, after in pairwise(command[:3]) if word == "-m")
    return Path(next(scripts, next(modules, command[0]))).name


def _capture_folder(command: Sequence[str]) -> Path:
    digest = hashlib.sha256(ascii([str(Path.cwd()), *command]).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w-]", "_", _name_of(command).removesuffix(".py"), flags=re.ASCII)[:40]
    return settings.store_dir() / PROGRAMS / f"{name}-{digest}.capture"


def _encoded(verdict: Verdict) -> bytes:
    return json.dumps(verdict.to_json(), indent=1).encode()


@contextmanager
def _rewinding_stdin() -> Iterator[None]:
    """A file that is the program's input serves each of its runs."""
    try:
        start = os.lseek(0, 0, os.SEEK_CUR)
    except OSError:
        start = 0
    yield
    with suppress(OSError):
        os.lseek(0, start, os.SEEK_SET)
