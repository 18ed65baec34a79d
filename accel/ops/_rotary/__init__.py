"""Rotary position embedding (RoPE), by halves. With mRoPE, the three axes are in cos and sin already."""

from collections.abc import Callable

from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._rotary import samples


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary position embedding (RoPE): `x * cos + rotate_half(x) * sin`.

    As in transformers, element `i` of the last dimension is paired with element `i + head_dim / 2`.

    Args:
        x: Queries or keys, of shape `[..., head_dim]` with an even `head_dim`.
        cos: The cosines, of shape `[..., head_dim]`. The leading dimensions must broadcast against those of `x`.
        sin: The sines, with the same requirements as `cos`.

    Returns:
        The rotated tensor, in the broadcast shape and the promoted dtype of the three inputs.

    Raises:
        TypeError: If an argument is not a tensor.
        ValueError: If `head_dim` is odd or differs between the inputs, or the shapes do not broadcast.
    """
    result: Tensor = dispatch(ROTARY_MUL, x, cos, sin)
    return result


def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> tuple[Tensor, Tensor]:
    """`rotary_mul` of two tensors in one launch. With `upcast`: fp32 maths, and each keeps its dtype."""
    result: tuple[Tensor, Tensor] = dispatch(ROTARY_QK, q, k, cos, sin, upcast)
    return result


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + _VF.cat([-x[..., half:], x[..., :half]], -1) * sin


def _rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> tuple[Tensor, Tensor]:
    return _each(_rotary_mul, q, k, cos, sin, upcast)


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


ROTARY_MUL = register_op(
    Op(
        name="rotary_mul",
        reference=_rotary_mul,
        validate=_validate,
        differentiable=("x",),
        linear=True,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)

ROTARY_QK = register_op(
    Op(
        name="rotary_qk",
        reference=_rotary_qk,
        validate=_validate_pair,
        differentiable=("q", "k"),
        outputs=("q_out", "k_out"),
        linear=True,
        built_from=("rotary_mul",),
        composition=_each,
        probe=samples.qk_probe,
        samples=samples.qk_usual,
        bad_inputs=samples.qk_bad,
        workloads=samples.qk_workloads,
    )
)
