"""The store's pins for one captured program: those to compare with their authors' configs, and dropping the losers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.analysis.proof import PinVerdict
from tuner.capture.pin.files import Pins, clear_pins, pin_files, pin_folders, revert_pin, store_folder, stored_pins
from tuner.capture.pin.nearby import Pin
from tuner.formats.capture import Capture, CapturedKernel


class ProgramPins:
    def __init__(self, capture: Capture, gpu: str) -> None:
        self._capture, self._gpu = capture, gpu
        self.sources = {unit.source for unit in capture.units}
        self.compared: dict[str, PinVerdict] = {}  # by the kernel's source, a hyphen and the shape's id
        for unit in capture.units:
            pins = self._stored(unit)
            for launch in unit.launches:
                if (pin := pins.get(id := str(launch.shape.get("id")))) and _differs(pin):
                    entry, authors = pin.entry, pin.nearby.authors[0]
                    gain = (entry.notes.get("default_us") or 0.0) / (entry.notes.get("latency_us") or 1.0)
                    self.compared[f"{unit.source}-{id}"] = PinVerdict(
                        unit.name, entry.shape, entry.config, authors, gain
                    )

    def keep_only(self, judged: Iterable[PinVerdict]) -> None:
        """A kernel that is left with its author's configs keeps its pins only if they spare it an autotuner's run."""
        for pin in (pin for pin in judged if pin.outcome == "dropped"):
            revert_pin(pin.kernel, self._capture.kernel(pin.kernel).source, self._gpu, str(pin.shape["id"]))
        for unit in (unit for unit in self._capture.units if not unit.autotunes):
            pins, own = self._stored(unit), {launch.shape.get("id") for launch in unit.launches}
            if pins and pins.keys() <= own and not any(map(_differs, pins.values())):
                clear_pins(unit.name, unit.source, self._gpu)

    @property
    def autotuners(self) -> int:
        """The kernels whose autotuners the pins keep from running."""
        return sum(unit.autotunes and bool(self._stored(unit)) for unit in self._capture.units)

    @property
    def overridden(self) -> list[str]:
        """The kernels for which `tuner run` would take other configs, from exported pins."""
        used, stored = pin_folders(), [store_folder()]
        units = self._capture.units if used != stored else ()
        return [unit.name for unit in units if self._pins(unit, used).configs != self._pins(unit, stored).configs]

    def drop_all(self) -> list[PinVerdict]:
        dropped = [replace(pin, outcome="dropped") for pin in self.compared.values()]
        self.keep_only(dropped)
        return dropped

    def _stored(self, unit: CapturedKernel) -> dict[str, Pin]:
        return stored_pins(unit.name, unit.source, self._gpu).by_id

    def _pins(self, unit: CapturedKernel, folders: Sequence[Path]) -> Pins:
        return Pins(pin_files(folders, self._gpu, unit.name.partition("-")[0]), unit.source)


def _differs(pin: Pin) -> bool:
    return any(config != pin.entry.config for config in pin.nearby.authors[:1])
