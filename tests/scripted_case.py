"""A benchmark case whose rivals behave as they are named. Workers import it, so it is no test module."""

import itertools
import os
import signal
import time

import torch

from accel.benchmarks.race import Turn, sample

_turns = itertools.count(1)
_spoilt = []  # as a card is, by a full allocator or an illegal access


class ScriptedCase:
    suite, name, size = "ops", "scripted", "small"

    def warm_up(self, rival):
        assert not _spoilt
        if rival in ("greedy", "broken"):
            _spoilt.append(rival)
        if rival == "greedy":
            torch.empty(1 << 60, dtype=torch.uint8)
        elif rival == "broken":
            raise ImportError("no such kernel")
        elif rival == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif rival == "stuck":
            time.sleep(3600)
        factor = {"wrong": 1.01, "nan": torch.nan}.get(rival, 1)
        return Turn(answers=sample(torch.arange(9.0 - (rival == "short")) * factor))

    def turn(self, rival):
        """Takes as many seconds as there have been turns in this worker."""
        turn = next(_turns)
        if rival == "fading" and turn > 2:
            raise RuntimeError("worn out")
        return Turn(turn, {"turn": turn})
