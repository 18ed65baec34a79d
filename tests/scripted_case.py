"""A benchmark case whose implementations behave as they are named. Workers import it, so it is no test module."""

import itertools
import os
import signal
import time

import torch

from accel.benchmarks.runner.implementation import Implementation
from accel.benchmarks.runner.turn import Turn, sample

_turns = itertools.count(1)
_spoilt = []  # as a device is, by a full allocator or an illegal access


class Scripted(Implementation):
    def __reduce__(self):
        """No worker could look it up."""
        return Scripted, (self.name,)


class ScriptedCase:
    def warm_up(self, implementation):
        name = implementation.name
        assert not _spoilt
        if name in ("greedy", "broken"):
            _spoilt.append(name)
        if name == "greedy":
            torch.empty(1 << 60, dtype=torch.uint8)
        elif name == "broken":
            raise ImportError("no such kernel")
        elif name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "stuck":
            time.sleep(3600)
        factor = {"wrong": 1.01, "nan": torch.nan}.get(name, 1)
        seconds = 7 if name == "wrong" else None  # a time that must go with the wrong result
        return Turn(seconds, answers=sample(torch.arange(9.0 - (name == "short")) * factor))

    def turn(self, implementation):
        """Takes as many seconds as there have been turns in this worker."""
        turn = next(_turns)
        if implementation.name == "fading" and turn > 2:
            raise RuntimeError("worn out")
        return Turn(turn, {"turn": turn})
