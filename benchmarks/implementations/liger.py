"""Liger-Kernel, called through its own code: as its patch comes, and tuned."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any
from unittest import mock

from torch import Tensor

from accel._models._families import BY_TYPE
from accel._support._runtime import require
from accel.benchmarks.runner.implementation import Function, Implementation, needs, op_from


def _why_absent(device_type: str | None) -> str | None:
    return needs("liger_kernel")(device_type) or ("Liger has no CPU kernels" if device_type == "cpu" else None)


def _patch(model_type: str) -> None:
    getattr(require("liger_kernel.transformers"), f"apply_liger_kernel_to_{model_type}")()


def _patch_with_swiglu(model_type: str) -> None:
    """Which its own patch leaves out."""
    _patch(model_type)
    family = BY_TYPE[model_type]
    module = require(family.module)
    setattr(module, family.name("mlp", module), require("liger_kernel.transformers").LigerSwiGLUMLP)


def _op(name: str) -> Function:
    functional, rope = require("liger_kernel.transformers.functional"), require("liger_kernel.transformers.rope")

    def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> Any:
        rotate = rope.liger_rotary_pos_emb_vision if upcast else rope.liger_rotary_pos_emb
        return rotate(q, k, cos.squeeze(1), sin.squeeze(1))

    def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        return functional.liger_layer_norm(total := residual + x, weight, bias, eps), total

    return op_from(
        name,
        rms_norm=functional.liger_rms_norm,
        add_rms_norm=lambda *args: functional.liger_fused_add_rms_norm(*args[:4]),
        add_layer_norm=add_layer_norm,
        swiglu=functional.liger_swiglu,
        rotary_qk=rotary_qk,
    )


def _loss(chunk_mem_const: int) -> Function:
    loss = require("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return partial(loss, chunk_mem_const=chunk_mem_const)


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Its loss has a much leaner path for CUDA tensors, which it picks by comparing with "cuda"."""
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        loss = require("liger_kernel.ops.fused_linear_cross_entropy")
        for function in vars(loss).values():
            if isinstance(function, FunctionType) and function.__module__ == loss.__name__:
                constants = tuple("cpu" if c == "cuda" else c for c in function.__code__.co_consts)
                function.__code__ = function.__code__.replace(co_consts=constants)
        yield


LIGER = Implementation(
    "liger",
    "#e69f00",
    help="Liger-Kernel with its default settings.",
    why_absent=_why_absent,
    patch=_patch,
    as_on_a_gpu=_as_on_a_gpu,
    op=_op,
    losses=lambda stock: [_loss(1)],
)
LIGER_TUNED = replace(
    LIGER,
    name="liger-tuned",
    colour="#d55e00",
    help="Liger-Kernel with its SwiGLU kernel added, and with larger chunks in its loss.",
    patch=_patch_with_swiglu,
    # Its loss takes 64 or 128 rows at a time by default. This is its own switch for 16 times as many.
    loss_options={"chunk_mem_const": 16},
    losses=lambda stock: [_loss(4), _loss(16), _loss(64)],
)
