import math
from collections.abc import Callable

import torch
from torch import Tensor

from accel._dispatch._route import dispatcher
from accel._registry._op import Args, Make, Op, Widths, at_least_float32


def cross_entropy(logits: Tensor, labels: Tensor, temperature: float = 1.0, entropy: bool = False) -> Tensor:
    """For each row, in fp32: minus the log-probability of its label, and then the `entropy` if that is asked for.

    A row with a negative label gives zeros and gets no gradient. The caller checks that no label is too large:
    a kernel stays within the row, but cannot raise.
    """
    result: Tensor = _dispatch((logits, labels, temperature, entropy))
    return result


def _reference(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
    wide = logits.to(at_least_float32(logits.dtype))
    logprobs = (wide if temperature == 1 else wide / temperature).log_softmax(1)
    result = -logprobs[torch.arange(logits.shape[0], device=logits.device), labels.clamp(min=0), None]
    if entropy:
        finite = logprobs.clamp(min=-1000)  # or a forbidden word would add 0 * inf
        result = torch.cat([result, -(logprobs.exp() * finite).sum(1, keepdim=True)], 1)
    return result.masked_fill(labels.unsqueeze(1) < 0, 0)


def _validate(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> None:
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"cross_entropy: logits is {list(logits.shape)} but labels is {list(labels.shape)}")
    if labels.dtype != torch.int64:
        raise TypeError(f"cross_entropy: labels must be int64, not {labels.dtype}")


def _inputs(make: Make, rows: int, words: int, ignored: bool = True) -> Args:
    logits, row = make(rows, words) * 3, torch.arange(rows)
    labels = ((row - 1) * 7919 % words).masked_fill((row % 4 == 2) & ignored, -100)
    return logits, labels.to(logits.device)


def _samples(make: Make) -> dict[str, Args]:
    logits, labels = _inputs(make, 9, 300)
    forbidden = torch.arange(300, device=logits.device) % 100 == 50
    return {
        "odd vocabulary": (*_inputs(make, 11, 1003), 1.0, False),
        "151936 words": (*_inputs(make, 3, 151936), 1.0, False),
        "entropy and temperature": (*_inputs(make, 7, 9000), 0.7, True),
        "far off centre": (logits + 200, labels, 1.0, True),
        "forbidden words": (logits.masked_fill(forbidden, -math.inf), labels, 1.3, True),
        "strided": (make(9, 2, 300)[:, 1], labels.repeat_interleave(2)[::2], 1.0, False),
        "transposed": (make(300, 9).T, labels, 1.0, False),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    # The real vocabulary would take stock gigabytes at these lengths. The loss suite has it.
    return {"16384 words": lambda make, tokens: (*_inputs(make, tokens, 16384, ignored=False), 1.0, False)}


_dispatch = dispatcher(
    Op(
        name="cross_entropy",
        parameters={"logits": "Tensor", "labels": "Tensor", "temperature": "float", "entropy": "bool"},
        indices=("labels",),
        reference=_reference,
        validate=_validate,
        differentiable=1,
        probe=lambda make, width, entropy: (*_inputs(make, max(8, 4096 // width), width), 0.8, entropy),
        samples=_samples,
        bad_inputs=lambda make: {"too few labels": (make(4, 64), _inputs(make, 3, 64)[1], 1.0, False)},
        workloads=_workloads,
    )
)
