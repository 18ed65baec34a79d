from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from accel._dispatch._route import dispatcher
from accel._registry._op import Args, Make, Op, Widths, at_least_float32


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate element i of each row of `x` with element i + width/2.

    `cos` and `sin` are as wide as `x` and broadcast against it. The result has the widest of the dtypes.
    """
    result: Tensor = _dispatch_one((x, cos, sin))
    return result


def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> tuple[Tensor, Tensor]:
    """`rotary_mul` of two tensors in one launch. With `upcast`: fp32 maths, and each keeps its dtype."""
    result: tuple[Tensor, Tensor] = _dispatch_pair((q, k, cos, sin, upcast))
    return result


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _each(
    rotate: Callable[..., Tensor], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool
) -> tuple[Tensor, Tensor]:
    if not upcast:
        return rotate(q, cos, sin), rotate(k, cos, sin)
    wide = at_least_float32(q.dtype)
    cos, sin = cos.to(wide), sin.to(wide)
    return rotate(q.to(wide), cos, sin).to(q.dtype), rotate(k.to(wide), cos, sin).to(k.dtype)


def _validate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] % 2:
        problem = "the last dimension of x must be even"
    elif not x.shape[-1:] == cos.shape[-1:] == sin.shape[-1:]:
        problem = "cos and sin must be as wide as x"
    elif not (_broadcast(x, cos) and _broadcast(x, sin) and _broadcast(cos, sin)):
        problem = "cos and sin must broadcast against x"
    else:
        return
    shapes = f"x is {list(x.shape)}, cos is {list(cos.shape)} and sin is {list(sin.shape)}"
    raise ValueError(f"rotary_mul: {problem}, but {shapes}")


def _broadcast(a: Tensor, b: Tensor) -> bool:
    return all(m == n or m == 1 or n == 1 for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


def _validate_pair(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> None:
    _validate(q, cos, sin)
    _validate(k, cos, sin)


def tables(make: Make, *shape: int) -> tuple[Tensor, Tensor]:
    # The two halves differ, unlike a model's, to show a kernel that reads only one.
    angles = make(*shape) * 3
    return angles.cos(), angles.sin()


def _text(make: Make, batch: int, heads: int, tokens: int, width: int = 128) -> Tensor:
    """Heads as attention holds them: a transposed view."""
    return make(batch, tokens, heads, width).transpose(1, 2)


def _probe(make: Make, width: int) -> Args:
    return _text(make, 2, 4, 3, width), *tables(make, 1, 1, 3, width)


def _probe_pair(make: Make, width: int, upcast: bool) -> Args:
    if upcast:  # as the vision tower has them
        return make(6, 4, width), make(6, 4, width), *tables(make, 6, 1, width), upcast
    q, cos, sin = _probe(make, width)
    return q, _text(make, 2, 2, 3, width), cos, sin, upcast


def _samples(make: Make) -> dict[str, Args]:
    return {
        "text": (_text(make, 2, 4, 5), *tables(make, 2, 1, 5, 128)),
        "positions shared by the batch": (_text(make, 2, 4, 5), *tables(make, 1, 1, 5, 128)),
        "one token": (_text(make, 1, 32, 1), *tables(make, 1, 1, 1, 128)),
        "one position for all": (_text(make, 2, 4, 5), *tables(make, 128)),
        "heads first": (make(2, 4, 5, 128), *tables(make, 5, 128)),
        "tokens first": (make(2, 5, 4, 128), *tables(make, 2, 5, 1, 128)),
        "vision heads of 72": (make(7, 3, 4, 72)[:, 0], *tables(make, 7, 1, 72)),
        "matrix": (make(9, 250), *tables(make, 9, 250)),
        "strided rows": (make(9, 4, 128)[..., ::2], *(t[..., ::2] for t in tables(make, 9, 1, 128))),
        "expanded": (make(1, 1, 64).expand(9, 4, 64), *tables(make, 9, 1, 64)),
        "fp32 tables": (_text(make, 2, 4, 5), *(t.float() for t in tables(make, 2, 1, 5, 128))),
        "fp32 input": (_text(make, 2, 4, 5).float(), *tables(make, 2, 1, 5, 128)),
    }


def _pair_samples(make: Make) -> dict[str, Args]:
    def vision(width: int, table_dtype: torch.dtype | None = None) -> Args:
        q, k, _ = make(7, 3, 4, width).unbind(1)
        return q, k, *(t.to(table_dtype or t.dtype) for t in tables(make, 7, 1, width)), True

    return {
        "text": (_text(make, 2, 4, 5), _text(make, 2, 2, 5), *tables(make, 2, 1, 5, 128), False),
        "one token": (_text(make, 1, 64, 1), _text(make, 1, 8, 1), *tables(make, 1, 1, 1, 128), False),
        "one key head": (_text(make, 2, 3, 5), make(2, 1, 5, 128), *tables(make, 1, 1, 5, 128), False),
        "vision heads of 64": vision(64, torch.float32),
        "vision heads of 72": vision(72, torch.float32),
        "vision with rounded tables": vision(72),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    return {
        "odd width": (make(4, 63), make(4, 63), make(4, 63)),
        "half-width tables": (make(4, 64), make(4, 32), make(4, 32)),
        "too few positions": (make(2, 8, 64), make(4, 64), make(4, 64)),
        "short sin": (make(2, 8, 64), make(8, 64), make(4, 64)),
        "scalars": (make(), make(), make()),
    }


def _bad_pairs(make: Make) -> dict[str, Args]:
    return {
        "narrow k": (make(4, 64), make(4, 32), make(4, 64), make(4, 64), False),
        "long k": (make(4, 64), make(8, 64), make(4, 64), make(4, 64), False),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        return _text(make, 1, w.heads, tokens, w.head), *model_tables(make, 1, 1, tokens, w.head)

    return {f"{w.heads} heads of {w.head}": text}


def _pair_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        q, k = (_text(make, 1, heads, tokens, w.head) for heads in (w.heads, w.kv_heads))
        return q, k, *model_tables(make, 1, 1, tokens, w.head), False

    def vision(make: Make, tokens: int) -> Args:
        q, k, _ = make(tokens, 3, w.vision_heads, w.vision_head).unbind(1)
        return q, k, *(t.float() for t in model_tables(make, tokens, 1, w.vision_head)), True

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}": text, f"vision heads of {w.vision_head}": vision}


def model_tables(make: Make, *shape: int) -> tuple[Tensor, ...]:
    """With equal halves, which some rivals assume."""
    return tuple(torch.cat([half, half], -1) for half in tables(make, *shape[:-1], shape[-1] // 2))


_dispatch_one = dispatcher(
    Op(
        name="rotary_mul",
        parameters={"x": "Tensor", "cos": "Tensor", "sin": "Tensor"},
        reference=_reference,
        validate=_validate,
        differentiable=1,
        linear=True,
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=_workloads,
    )
)

_dispatch_pair = dispatcher(
    Op(
        name="rotary_qk",
        parameters={"q": "Tensor", "k": "Tensor", "cos": "Tensor", "sin": "Tensor", "upcast": "bool"},
        reference=partial(_each, _reference),
        validate=_validate_pair,
        outputs=2,
        differentiable=2,
        linear=True,
        built_from=("rotary_mul",),
        composition=_each,
        probe=_probe_pair,
        samples=_pair_samples,
        bad_inputs=_bad_pairs,
        workloads=_pair_workloads,
    )
)
