"""A residual sum with the norm after it. This can go once transformers runs one kernel there on every device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import FLOATS, contains, current, gathered, why_not_float
from accel.ops._norm import add_rms_norm
from accel.ops._zero_centred import add_zero_centred_rms_norm
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.layers.norms import epsilon, stock_norm, why_not_its_dtype, why_not_norm
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, Refusal, reroute, splice


def _add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon, True)


def _add_and_norm_zero_centred(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return add_zero_centred_rms_norm(x, residual, norm.weight, epsilon(norm))


def _add_and_norm_of(model: Modeling) -> Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]:
    return _add_and_norm_zero_centred if model.family.zero_centred else _add_and_norm


def dtype_of_sum(x: Tensor, residual: Tensor) -> torch.dtype:
    """Any two that differ, of fp32, bf16 and fp16, give fp32."""
    return x.dtype if x.dtype == residual.dtype else torch.float32


def why_not_sum(stock: Bypassed, norm: Any, x: Tensor, residual: Tensor) -> Refusal | None:
    if x.shape != residual.shape:
        return Refusal("unsupported", "the residual", "has a different shape from the tensor that is added to it")
    if x.dtype not in FLOATS or residual.dtype not in FLOATS:
        return why_not_float("the input", x) or why_not_float("the residual", residual)
    return why_not_norm(stock, norm, x.shape[-1]) or why_not_its_dtype(stock, norm, dtype_of_sum(x, residual))


def _fuse_within_the_layer(model: Modeling) -> None:
    """Stock writes the sum and reads it again, and its backward adds two gradients in a pass of their own."""
    splice(
        model.module,
        model.forward("layer"),
        pattern="""
            X = RESIDUAL + X
            RESIDUAL = X
            X = self.post_attention_layernorm(X)
        """,
        guard="_norm := gathered(self.post_attention_layernorm)",
        refuses="why_not_sum(stock_norm, _norm, X, RESIDUAL)",
        fused="X, RESIDUAL = add_and_norm(_norm, X, RESIDUAL)",
        helpers={
            "why_not_sum": why_not_sum,
            "stock_norm": stock_norm(model),
            "gathered": gathered,
            "add_and_norm": _add_and_norm_of(model),
        },
    )


def _fuse_with_the_next_layer(model: Modeling) -> None:
    """In a step of `generate`, where nothing comes between two layers, each runs the next one's first norm."""
    path, pattern = model.forward("layer"), "X = RESIDUAL + X\nreturn X"
    if not contains(model.module, path, pattern):  # Qwen2-VL's layer returns a tuple in older releases
        return
    reroute(model.module, path, {"self.input_layernorm": _unless_done})
    splice(
        model.module,
        path,
        pattern=pattern,
        guard="_next := next_norm(self)",
        refuses="why_not_sum(stock_norm, _next, X, RESIDUAL)",
        fused="return add_and_norm_ahead(_next, X, RESIDUAL)",
        helpers={
            "next_norm": _next_norm,
            "why_not_sum": why_not_sum,
            "stock_norm": stock_norm(model),
            "add_and_norm_ahead": partial(_add_and_norm_ahead, _add_and_norm_of(model)),
        },
    )


def _next_norm(layer: Any) -> Any:
    step = current(Step)
    return step.next_layer[layer].input_layernorm if step and layer in step.next_layer else None


def _add_and_norm_ahead(add_and_norm: Any, norm: Any, x: Tensor, residual: Tensor) -> Any:
    step = current(Step)
    assert step
    normed, total = add_and_norm(norm, x, residual)
    step.normed = {(norm, id(total)): normed}
    return total


def _unless_done(norm: Any, x: Tensor) -> Any:
    step = current(Step)
    normed = step.normed.pop((norm, id(x)), None) if step else None
    return norm(x) if normed is None else normed


_OPS = "add_rms_norm", "add_zero_centred_rms_norm"
PATCHES = [*per_family("text_add_norm", _fuse_within_the_layer, _fuse_with_the_next_layer, ops=_OPS, label="norms")]
