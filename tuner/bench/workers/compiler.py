"""Runs in a worker with no card: finds which binaries a config needs, and compiles them into the disk caches."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache, partial

import torch

from tuner.backends import cuda
from tuner.backends.binary import Binary
from tuner.backends.meta_device import shaped_inputs, to_meta, with_all
from tuner.backends.triton_jit import OfflineCompiler, skip_autotuners
from tuner.bench.cards import Card
from tuner.bench.deadline import COMPILE_LIMIT_S, deadline
from tuner.bench.workers.loading import load
from tuner.core.errors import TunerError
from tuner.core.task import Config, Task
from tuner.core.template import Arguments
from tuner.runtime.device import set_meta_gpu


class Compiler:
    def __init__(self, card: Card, niceness: int) -> None:
        os.nice(niceness)
        self._gpu = card.gpu
        self._triton = OfflineCompiler(card.gpu)
        skip_autotuners()
        set_meta_gpu(card.gpu)
        # So many host functions assert this that it is worth answering as the card would.
        torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type != "cpu")  # type: ignore[assignment]

    def warm_up(self, target: str) -> None:
        with suppress(Exception):  # the first compile meets the same error, and reports it
            self._triton.warm_up()
            load(target)

    def plan(self, target: str, task: Task, config: Config) -> tuple[str, ...]:
        """The ids of the config's binaries; none if the host function needs real data or a real device."""
        return tuple(self._binaries(target, task, config, ()))

    def build(self, target: str, task: Task, config: Config, wanted: Collection[str]) -> dict[str, Binary | None]:
        return self._binaries(target, task, config, wanted)

    def _binaries(self, target: str, task: Task, config: Config, wanted: Collection[str]) -> dict[str, Binary | None]:
        function, arguments = load(target).template.function, _arguments(target, task)
        if arguments is None:
            return {}
        args, kwargs = arguments
        call = partial(with_all, lambda: function(*args, **kwargs, config=dict(config)))
        try:
            with deadline(COMPILE_LIMIT_S), torch.no_grad(), cuda.offline(self._gpu, wanted) as by_nvcc:
                return self._triton.binaries(call, wanted) | by_nvcc
        except Exception as error:
            if wanted and isinstance(error, OSError):
                raise TunerError(f"cannot write compiled kernels: {error}") from None
            return {}  # the measuring process will compile it, and only there can the config be blamed


@lru_cache(maxsize=4096)
def _arguments(target: str, task: Task) -> Arguments | None:
    try:
        args, kwargs = shaped_inputs(load(target).template, task.shape, getattr(torch, task.dtype))
    except Exception:
        return None
    return to_meta(args), to_meta(kwargs)
