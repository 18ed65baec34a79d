"""Inputs of the LM head with its cross entropy, for checks and tests."""

import math

import torch

from accel._registry._op import Args, Make


def _inputs(make: Make, rows: int, width: int, vocab_size: int) -> Args:
    hidden, weight = make(rows, width), make(vocab_size, width) * (3 / math.sqrt(width))
    labels = (torch.arange(rows) - 1) * 7919 % vocab_size
    labels[0] = vocab_size - 1
    grad_output = make(rows, 1).float()
    grad_output[1] = 0
    return hidden, weight, labels.to(hidden.device), grad_output, make(rows, vocab_size)


def probe(make: Make, width: int) -> Args:
    return _inputs(make, 150, width, 1003)


def usual(make: Make) -> dict[str, Args]:
    hidden, weight, *rest = _inputs(make, 40, 64, 300)
    return {
        "odd vocabulary": _inputs(make, 99, 72, 1003),
        "vocabulary of 151936": _inputs(make, 9, 16, 151936),
        "no gradient": (*_inputs(make, 64, 128, 512)[:3], None, None),
        "far off centre": (hidden + 2, weight + 1, *rest),
        "transposed": (hidden.T.contiguous().T, weight.T.contiguous().T, *rest),
    }


def bad(make: Make) -> dict[str, Args]:
    hidden, weight, labels, grad_output, grad_logits = _inputs(make, 4, 64, 32)
    return {
        "too few labels": (hidden, weight, labels[:3], grad_output, grad_logits),
        "no room for the gradient": (hidden, weight, labels, grad_output, None),
    }
