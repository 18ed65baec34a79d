"""Inputs of cross entropy, for checks, tests and benchmarks."""

import math
from collections.abc import Callable

import torch

from accel._registry._op import Args, Make, Widths


def _inputs(make: Make, rows: int, vocab_size: int, ignored: bool = True) -> Args:
    logits, row = make(rows, vocab_size) * 3, torch.arange(rows)
    labels = ((row - 1) * 7919 % vocab_size).masked_fill((row % 4 == 2) & ignored, -100)
    return logits, labels.to(logits.device)


def probe(make: Make, vocab_size: int, entropy: bool) -> Args:
    return *_inputs(make, max(8, 4096 // vocab_size), vocab_size), 0.8, entropy


def usual(make: Make) -> dict[str, Args]:
    logits, labels = _inputs(make, 9, 300)
    forbidden = torch.arange(300, device=logits.device) % 100 == 50
    return {
        "odd vocabulary": (*_inputs(make, 11, 1003), 1.0, False),
        "vocabulary of 151936": (*_inputs(make, 3, 151936), 1.0, False),
        "entropy and temperature": (*_inputs(make, 7, 9000), 0.7, True),
        "far off centre": (logits + 200, labels, 1.0, True),
        "forbidden tokens": (logits.masked_fill(forbidden, -math.inf), labels, 1.3, True),
        "strided": (make(9, 2, 300)[:, 1], labels.repeat_interleave(2)[::2], 1.0, False),
        "transposed": (make(300, 9).T, labels, 1.0, False),
    }


def workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    # The real vocabulary would take stock gigabytes at these lengths. The loss suite has it.
    return {"vocabulary 16384": lambda make, tokens: (*_inputs(make, tokens, 16384, ignored=False), 1.0, False)}


def bad(make: Make) -> dict[str, Args]:
    return {"too few labels": (make(4, 64), _inputs(make, 3, 64)[1], 1.0, False)}
