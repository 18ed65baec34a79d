"""Both rotary ops, from one function of rotary.cpp each way."""

from collections.abc import Callable
from functools import partial

from accel.backends.cpu.launch import Launcher
from accel.ops.layouts import RotaryLayout, rotary_kernels


def _launch_for(layout: RotaryLayout, function: str) -> Callable[..., None]:
    return Launcher(
        "rotary",
        function,
        {"X": layout.x_dtype, "TABLE": layout.table_dtype, "PRODUCT": layout.product_dtype, "OUT": layout.out_dtype},
        batches=layout.batches,
        tokens=layout.tokens,
        half=layout.half,
        q_heads=layout.q_heads,
        k_heads=layout.k_heads,
        **layout.strides,
    ).launch


KERNELS = rotary_kernels(partial(_launch_for, function="forward"), partial(_launch_for, function="backward"))
