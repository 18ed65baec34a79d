"""Adapters on a few rows, in one call for each. It reads them where they lie, and rounds them in registers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.backends.cpu.swiglu import swiglu_forward
from accel.ops.layouts import AdaptedProjection, allocator, lora_add_kernels

Sum = tuple[Launcher, Callable[[], Tensor]] | None


def _plan_one(x: Tensor, projection: AdaptedProjection, dtype: torch.dtype) -> Sum:
    base, a, _, scale = projection
    if a is None:
        return None
    macros: Macros = {"X": x.dtype, "ADAPTER": a.dtype, "BASE": base.dtype, "MATMUL": dtype}
    sizes = {"rows": x.shape[:-1].numel(), "width": x.shape[-1], "rank": len(a), "size": base.shape[-1]}
    return Launcher("lora_add", "add", macros, scale=scale, **sizes), allocator(base, base.dtype)


def _run(sums: Sequence[Sum], x: Tensor, *by_projection: Sequence[Tensor]) -> list[Tensor]:
    results = []
    for planned, base, a, b in zip(sums, *by_projection, strict=True):
        if planned is None:
            results.append(base if len(sums) == 2 else base.clone())
            continue
        launcher, new_out = planned
        results.append(new_out())
        launcher.launch(x=x, base=base, a=a, b=b, out=results[-1])
    return [swiglu_forward(*results)] if len(sums) == 2 else results


def _plan(x: Tensor, projections: list[AdaptedProjection], dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    return partial(_run, [_plan_one(x, each, dtype) for each in projections])


KERNELS = lora_add_kernels(_plan)
