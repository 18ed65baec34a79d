"""Inputs of the experts, for checks, tests and benchmarks."""

import math

from torch import Tensor

from accel._registry._op import Args, Make
from accel.ops._experts.layout import has_few_expert_rows

_CHOICES = (
    384  # of an expert, in a check. With fewer, the error of the gradient of topk_weights would be a matter of luck.
)


def _inputs(make: Make, hidden: int, width: int, num_experts: int, k: int, idle: bool = False) -> Args:
    x, scores = make(_CHOICES // k + 1, hidden), make(_CHOICES // k + 1, num_experts).cpu().float()
    scores[:, 1] -= 100 * idle
    topk_weights, topk_ids = scores.softmax(1).topk(k)
    gate_up, down = (
        make(num_experts, 2 * width, hidden) / math.sqrt(hidden),
        make(num_experts, hidden, width) / math.sqrt(width),
    )
    return x, topk_weights.to(x), gate_up, down, topk_ids.to(x.device)


def _transposed(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Args:
    return x, topk_weights, gate_up.mT.contiguous().mT, down.mT.contiguous().mT, topk_ids


def traits(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Args:
    return down.stride(2) != 1, down.shape[2] % 8 == 0, has_few_expert_rows(x, topk_weights, gate_up, down, topk_ids)


def probe(make: Make, hidden: int, transposed: bool, aligned: bool, few_rows: bool) -> Args:
    args = _inputs(make, hidden, 32 if aligned else 27, *((25, 8) if few_rows else (4, 2)), idle=True)
    return _transposed(*args) if transposed else args


def usual(make: Make) -> dict[str, Args]:
    x, topk_weights, gate_up, down, topk_ids = args = _inputs(make, 64, 32, 4, 2, idle=True)
    return {
        "an idle expert, and square weights": args,
        "top 1": _inputs(make, 64, 24, 3, 1),
        "every expert": _inputs(make, 64, 48, 3, 3),
        "a few rows for each expert": _inputs(make, 64, 16, 25, 8),
        "odd sizes": _inputs(make, 37, 19, 2, 2),
        "transposed weights": _transposed(*args),
        "fp32 topk_weights": (x, topk_weights.float(), gate_up, down, topk_ids),
        "strided": (make(64, len(x)).T, topk_weights.T.contiguous().T, gate_up, down, topk_ids.T.contiguous().T),
    }


def bad(make: Make) -> dict[str, Args]:
    x, topk_weights, gate_up, down, topk_ids = _inputs(make, 64, 24, 3, 2)
    return {
        "the other layout": (x, topk_weights, gate_up.mT, down.mT, topk_ids),
        "too few tokens": (x[:3], topk_weights, gate_up, down, topk_ids),
    }


def routing_probe(make: Make, k: int) -> Args:
    logits = make(_CHOICES, k)
    return logits.float().softmax(1) * make(_CHOICES, 1).float().sigmoid(), logits


def routing_usual(make: Make) -> dict[str, Args]:
    top_probs, logits = routing_probe(make, 8)
    return {
        "top 8": (top_probs, logits),
        "top 10": routing_probe(make, 10),
        "one token": (top_probs[:1], logits[:1]),
        "fp32 weights": (top_probs, logits.float()),
    }
