from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from accel._dispatch._route import dispatcher
from accel._dispatch._select import is_offered
from accel._registry._op import Args, Make, Op, Widths, autocast
from accel.ops._attention import attention, is_served

_SHORT = 128  # tokens; PyTorch has another kernel for longer sequences


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    """Attention within each of several sequences, laid end to end as [tokens, heads, width].

    Vendors differ on where the sequences' bounds should be, so both forms are given: `lengths` on the host, and
    their running totals from 0, `offsets`, on the device.
    """
    args: Args = (*autocast(q, k, v), offsets, lengths, scale, causal)
    if len(lengths) == 1 and is_offered("attention", q.device):
        batch_of_one: Args = (*(t.transpose(0, 1).unsqueeze(0) for t in args[:3]), None, scale, causal)
        if is_served(*batch_of_one):
            return attention(*batch_of_one).squeeze(0).transpose(0, 1)
    result: Tensor = _reference(*args) if len(lengths) == 1 else _dispatch(args)
    return result


def _reference(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    def attend(*heads_last: Tensor) -> Tensor:
        q, k, v = (t.transpose(0, 1).unsqueeze(0) for t in heads_last)
        grouped = bool(q.shape[1] != k.shape[1])
        result = scaled_dot_product_attention(q, k, v, scale=scale, is_causal=causal, enable_gqa=grouped)
        return result.squeeze(0).transpose(0, 1)

    if len(lengths) == 1:
        return attend(q, k, v)
    return torch.cat(list(map(attend, *(t.split(lengths) for t in (q, k, v)))))


def _validate(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], *_: object) -> None:
    if q.dim() != 3 or k.shape != v.shape or k.dim() != 3 or q.shape[::2] != k.shape[::2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"varlen_attention: q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}")
    if sum(lengths) != q.shape[0] or offsets.shape != (len(lengths) + 1,):
        shapes = f"q is {list(q.shape)} and offsets is {list(offsets.shape)}"
        raise ValueError(f"varlen_attention: {len(lengths)} sequences have {sum(lengths)} tokens, but {shapes}")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"varlen_attention: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")


def _inputs(make: Make, lengths: list[int], heads: int, kv_heads: int, width: int, *, causal: bool = False) -> Args:
    q, (k, v) = make(sum(lengths), heads, width), make(sum(lengths), 2, kv_heads, width).unbind(1)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=q.device)
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, offsets, lengths, 0.8 * width**-0.5, causal


def _traits(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: list[int], scale: float, causal: bool) -> Args:
    return bool(q.shape[1] != k.shape[1]), max(lengths) > _SHORT, causal


def _probe(make: Make, width: int, grouped: bool, long: bool, causal: bool) -> Args:
    return _inputs(make, [7, 24 + long * _SHORT, 40], 2 + 2 * grouped, 2, width, causal=causal)


def _samples(make: Make) -> dict[str, Args]:
    return {
        "vision heads of 72": _inputs(make, [24, 8, 16], 2, 2, 72),
        "vision heads of 64": _inputs(make, [4, 200], 2, 2, 64),
        "packed text": _inputs(make, [1, 30, 9], 4, 2, 128, causal=True),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    q, k, v, offsets, lengths, *rest = _inputs(make, [4, 4], 3, 1, 64)
    return {
        "lengths that fall short": (q, k, v, offsets, [4, 3], *rest),
        "heads that do not group": (q, make(8, 2, 64), make(8, 2, 64), offsets, lengths, *rest),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def of(shares: Sequence[int], *heads: int, causal: bool = False) -> Callable[[Make, int], Args]:
        def inputs(make: Make, tokens: int) -> Args:
            return _inputs(make, [max(4, tokens * share // sum(shares)) for share in shares], *heads, causal=causal)

        return inputs

    vision = w.vision_heads, w.vision_heads, w.vision_head
    return {
        f"vision heads of {w.vision_head}": of([1] * 4, *vision),
        f"vision heads of {w.vision_head}, 12 unequal images": of([2, 5, 3, 6] * 3, *vision),
        f"{w.heads}+{w.kv_heads} heads of {w.head}, 4 packed samples": of(
            [7, 3, 5, 1], w.heads, w.kv_heads, w.head, causal=True
        ),
    }


_dispatch = dispatcher(
    Op(
        name="varlen_attention",
        parameters={
            **dict.fromkeys(["q", "k", "v", "offsets"], "Tensor"),
            "lengths": "int[]",
            "scale": "float",
            "causal": "bool",
        },
        indices=("offsets",),
        reference=_reference,
        validate=_validate,
        differentiable=3,
        optional=True,
        traits=_traits,
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=_workloads,
    )
)
