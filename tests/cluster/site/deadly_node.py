import os
import signal

from simulated_node import Player, SimulatedNode

DEADLY = {"A": 3, "B": 4}


class DeadlyPlayer(Player):
    def trial(self, target, task, config, *rest):
        if config == DEADLY:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().trial(target, task, config, *rest)


class DeadlyNode(SimulatedNode):
    """One config ends the whole Dask worker, as running out of memory does under Slurm."""

    player = DeadlyPlayer
