"""A benchmark case whose contenders behave as they are named. Workers import it, so it is no test module."""

import itertools
import os
import signal
import time

import torch

from accel.benchmarks.race import Turn, sample

_turns = itertools.count(1)
_spoilt = []  # as a device is, by a full allocator or an illegal access


class ScriptedCase:
    suite, name, size = "ops", "scripted", "small"

    def warm_up(self, contender):
        assert not _spoilt
        if contender in ("greedy", "broken"):
            _spoilt.append(contender)
        if contender == "greedy":
            torch.empty(1 << 60, dtype=torch.uint8)
        elif contender == "broken":
            raise ImportError("no such kernel")
        elif contender == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif contender == "stuck":
            time.sleep(3600)
        factor = {"wrong": 1.01, "nan": torch.nan}.get(contender, 1)
        return Turn(answers=sample(torch.arange(9.0 - (contender == "short")) * factor))

    def turn(self, contender):
        """Takes as many seconds as there have been turns in this worker."""
        turn = next(_turns)
        if contender == "fading" and turn > 2:
            raise RuntimeError("worn out")
        return Turn(turn, {"turn": turn})
