import math

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from accel._dispatch._route import dispatcher
from accel._registry._op import Args, Make, Op

_SHARES = 384  # in a check. With fewer, the error of the shares' gradient would be a matter of luck.


def experts(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    """For each token, the SwiGLU MLPs of its `chosen` experts, summed in their `shares`.

    x is [tokens, hidden], shares and chosen [tokens, k], gate_up [experts, 2 * width, hidden] with the gate first,
    and down [experts, hidden, width]. It computes in the weights' dtype, whatever autocast says.
    """
    result: Tensor = _dispatch((x, shares, gate_up, down, chosen))
    return result


def _reference(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
    order = chosen.flatten().cpu().argsort(stable=True)
    counts = chosen.flatten().cpu().bincount(minlength=len(down)).tolist()
    groups = x.index_select(0, (order // chosen.shape[1]).to(x.device)).split(counts)
    results = []
    with torch.autocast(x.device.type, enabled=False):
        for rows, first, second in zip(groups, gate_up, down, strict=True):
            gate, up = linear(rows, first).chunk(2, 1)
            results.append(linear(silu(gate) * up, second))
        by_token = torch.cat(results).index_select(0, order.argsort().to(x.device)).unflatten(0, chosen.shape)
        return torch.sum(by_token * shares.unsqueeze(2), 1).to(x.dtype)


def _validate(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> None:
    if x.dim() != 2 or chosen.dim() != 2 or not (shares.shape == chosen.shape and len(chosen) == len(x)):
        raise ValueError(f"experts: x is {list(x.shape)}, shares is {list(shares.shape)}, chosen {list(chosen.shape)}")
    if down.dim() != 3 or down.shape[1] != x.shape[1] or gate_up.shape != (len(down), 2 * down.shape[2], x.shape[1]):
        raise ValueError(f"experts: x is {list(x.shape)}, gate_up is {list(gate_up.shape)}, down {list(down.shape)}")
    if not x.dtype == gate_up.dtype == down.dtype or chosen.dtype != torch.int64:
        raise TypeError("experts: x and the weights must have one dtype, and chosen must be int64")


def _inputs(make: Make, hidden: int, width: int, count: int, k: int, idle: bool = False) -> Args:
    x, scores = make(_SHARES // k + 1, hidden), make(_SHARES // k + 1, count).cpu().float()
    scores[:, 1] -= 100 * idle
    shares, chosen = scores.softmax(1).topk(k)
    gate_up, down = make(count, 2 * width, hidden) / math.sqrt(hidden), make(count, hidden, width) / math.sqrt(width)
    return x, shares.to(x), gate_up, down, chosen.to(x.device)


def _transposed(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> Args:
    return x, shares, gate_up.mT.contiguous().mT, down.mT.contiguous().mT, chosen


def _probe(make: Make, hidden: int, transposed: bool, aligned: bool) -> Args:
    args = _inputs(make, hidden, 32 if aligned else 27, 4, 2, idle=True)
    return _transposed(*args) if transposed else args


def _samples(make: Make) -> dict[str, Args]:
    x, shares, gate_up, down, chosen = args = _inputs(make, 64, 32, 4, 2, idle=True)
    return {
        "an idle expert, and square weights": args,
        "top 1": _inputs(make, 64, 24, 3, 1),
        "every expert": _inputs(make, 64, 48, 3, 3),
        "odd sizes": _inputs(make, 37, 19, 2, 2),
        "transposed weights": _transposed(*args),
        "fp32 shares": (x, shares.float(), gate_up, down, chosen),
        "strided": (make(64, len(x)).T, shares.T.contiguous().T, gate_up, down, chosen.T.contiguous().T),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    x, shares, gate_up, down, chosen = _inputs(make, 64, 24, 3, 2)
    return {
        "the other layout": (x, shares, gate_up.mT, down.mT, chosen),
        "too few tokens": (x[:3], shares, gate_up, down, chosen),
    }


_dispatch = dispatcher(
    Op(
        name="experts",
        parameters=dict.fromkeys(["x", "shares", "gate_up", "down", "chosen"], "Tensor"),
        indices=("chosen",),
        reference=_reference,
        validate=_validate,
        differentiable=4,
        optional=True,
        traits=lambda x, shares, gate_up, down, chosen: (down.stride(2) != 1, down.shape[2] % 8 == 0),
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=lambda widths: {},  # the experts suite times the whole block, against transformers' own paths
    )
)
