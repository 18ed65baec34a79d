from collections.abc import Callable
from functools import partial

from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import NormRotaryLayout, norm_rotary_kernel

_WIDEST = 2048  # a head is kept on the stack


def _launcher(function: str, layout: NormRotaryLayout) -> Launcher:
    macros: Macros = {"X": layout.x_dtype, "WEIGHT": layout.weight_dtype, "TABLE": layout.table_dtype}
    macros |= {"NORMED": layout.normed_dtype, "OUT": layout.out_dtype, "ZERO_CENTRED": layout.zero_centred}
    return Launcher(
        "norm_rotary",
        function,
        macros,
        eps=layout.eps,
        tokens=layout.tokens,
        table_rows=layout.table_rows,
        width=layout.width,
        half=layout.half,
        q_heads=layout.q_heads,
        k_heads=layout.k_heads,
        q_stride=layout.q_stride,
        k_stride=layout.k_stride,
        q_head_stride=layout.q_head_stride,
        k_head_stride=layout.k_head_stride,
    )


def _forward(layout: NormRotaryLayout) -> Callable[..., None]:
    return _launcher("forward", layout).launch


def _backward(layout: NormRotaryLayout) -> Callable[..., Tensor | None]:
    return partial(_launch_backward, _launcher("backward", layout))


def _launch_backward(launcher: Launcher, trained: bool, q_weight: Tensor, **tensors: Tensor) -> Tensor | None:
    grad_weights = q_weight.new_empty(2, len(q_weight)) if trained else None
    launcher.launch(q_weight=q_weight, grad_weights=grad_weights, **tensors)
    return grad_weights


def _limit(q: Tensor, k: Tensor) -> str | None:
    return f"the head dimension exceeds {_WIDEST}" if q.shape[-1] > _WIDEST else None


KERNELS = [norm_rotary_kernel(_forward, _backward, _limit, zero_centred=flag) for flag in (False, True)]
