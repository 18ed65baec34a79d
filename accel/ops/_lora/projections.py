"""Adapted projections of one input, as one node of autograd. It is the same on every device, around its matmuls.

The matmuls add to their own output, except on an NPU, where each sum is one pass in place. The scale goes on the
low-rank tensor, and the projections share one saved input and one gradient of it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _nn

from accel._dispatch._composite import SECOND_DERIVATIVE, gradients_of, is_selectively_checkpointed, saving_as_it_is
from accel._dispatch._conditions import is_plain, transform
from accel._registry._kernel import ForNow, Kernel
from accel._report._record import note_refusal
from accel._report._refusal import Refusal
from accel.ops._linear.matmul import MatmulSum, project
from accel.ops._lora_down import lora_down, lora_down_grad
from accel.ops._swiglu import SWIGLU, swiglu


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    mask: Tensor | None
    """Dropout's, in the input's shape. Its factor is part of the scale."""
    scale: float


class Projection(NamedTuple):
    """All its tensors have the input's dtype."""

    weight: Tensor | None
    bias: Tensor | None
    adapters: Sequence[Adapter]
    dequantize: Callable[[], Tensor] | None = None
    """Makes the weight where that is None. The result is never kept."""

    def dense_weight(self) -> Tensor:
        return self.dequantize() if self.dequantize else self.weight  # type: ignore[return-value]


def project_each(x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    return _project(x.detach(), (x,), projections)


def project_swiglu(gate: Tensor, up: Tensor, projection: Projection) -> Tensor:
    """The projection of `swiglu(gate, up)`, which is not saved but made again in the backward."""
    return _project(swiglu(gate.detach(), up.detach()), (gate, up), [projection])[0]


def _project(x: Tensor, sources: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    """`x` is the value of its one source, or the SwiGLU of its two."""
    rows = _as_rows(x)
    with torch.no_grad():
        lows = [_down(rows, adapter) for projection in projections for adapter in projection.adapters]
    layout, tensors = _flattened(projections)
    # The node comes before the large matmuls. A checkpoint's recomputation ends when the last tensor is saved, and so
    # spares those of the layer's last projection.
    outputs = accel_lora.apply(layout, x, len(sources), *sources, *tensors, *lows)
    remaining = iter(lows)
    with torch.no_grad():
        for output, projection in zip(outputs, projections, strict=True):
            total = MatmulSum(_as_rows(output.detach()), projection.bias)
            for adapter in projection.adapters:  # the small terms first, where rounding costs least
                total.add(next(remaining), adapter.b.T)
            total.add(rows, projection.dense_weight().T)
    return outputs  # type: ignore[no-any-return]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _down(rows: Tensor, adapter: Adapter) -> Tensor:
    a, mask = adapter.a.detach(), adapter.mask
    return (project(rows, a) if mask is None else lora_down(rows, a, _as_rows(mask))).mul_(adapter.scale)


class _Layout(NamedTuple):
    """A projection without its tensors, which only autograd may hold."""

    scales: Sequence[float]
    dequantize: Callable[[], Tensor] | None


def _flattened(projections: Sequence[Projection]) -> tuple[list[_Layout], list[Tensor | None]]:
    layout, tensors = [], []
    for weight, bias, adapters, dequantize in projections:
        layout.append(_Layout([adapter.scale for adapter in adapters], dequantize))
        tensors += [weight, bias, *(tensor for adapter in adapters for tensor in adapter[:3])]
    return layout, tensors


def _unflattened(layout: Sequence[_Layout], values: Iterator[Any]) -> list[Projection]:
    """Takes from `values` one for each tensor: the tensor itself, or whether it needs a gradient."""
    projections = []
    for scales, dequantize in layout:
        weight, bias = next(values), next(values)
        adapters = [Adapter(next(values), next(values), next(values), scale) for scale in scales]
        projections.append(Projection(weight, bias, adapters, dequantize))
    return projections


def _unpacked(ctx: Any, values: Sequence[Any]) -> tuple[Sequence[Any], list[Projection], Iterator[Any]]:
    """The sources, the projections and the low-rank tensors."""
    rest = iter(values[ctx.sources :])
    return values[: ctx.sources], _unflattened(ctx.layout, rest), rest


class accel_lora(torch.autograd.Function):  # named for profiles and `grad_fn`, as the other ops' are
    @staticmethod
    def forward(ctx: Any, layout: Sequence[_Layout], x: Tensor, sources: int, *tensors: Any) -> tuple[Tensor, ...]:
        """Returns outputs that the caller is yet to fill."""
        ctx.layout, ctx.sources = layout, sources
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)  # so that a projection which the loss does not use gets no gradient
        outputs = tuple(x.new_empty(*x.shape[:-1], _width(each)) for each in _unpacked(ctx, tensors)[1])
        source_needs, needs, _ = _unpacked(ctx, ctx.needs_input_grad[3:])
        is_trained = [any(source_needs) or any(_flattened([each])[1]) for each in needs]
        ctx.mark_non_differentiable(*(out for out, trained in zip(outputs, is_trained, strict=True) if not trained))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [each for each in grad_outputs if each is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        saved, device = ctx.saved_tensors, given[0].device
        if note_refusal("lora", _why_by_autograd(given), device):
            reference = partial(_all_plainly, ctx)
            return None, None, None, *gradients_of(reference, saved, ctx.needs_input_grad[3:], grad_outputs)
        with torch.autocast(device.type, enabled=False):
            return None, None, None, *_gradients(ctx, saved, grad_outputs)


def _why_by_autograd(grad_outputs: Sequence[Tensor]) -> Refusal | None:
    if torch.is_grad_enabled():
        return SECOND_DERIVATIVE
    if not all(map(is_plain, grad_outputs)):
        return Refusal("unsupported", "a tensor in the backward", "is not a plain tensor")
    return transform()


def _width(projection: Projection) -> int:
    return len(projection.adapters[0].b if projection.weight is None else projection.weight)


def _gradients(ctx: Any, saved: Sequence[Any], grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    sources, projections, lows = _unpacked(ctx, saved)
    source_needs, needs, _ = _unpacked(ctx, ctx.needs_input_grad[3:])
    if len(sources) == 1:
        (x,) = sources
    else:
        with torch.enable_grad(), saving_as_it_is():
            sources = [source.detach().requires_grad_() for source in sources]
            x = swiglu(*sources)
    rows, grad_outputs = _as_rows(x.detach()), [None if each is None else _as_rows(each) for each in grad_outputs]
    grad_x = MatmulSum(rows.new_empty(rows.shape)) if any(source_needs) else None

    gradients: list[Tensor | None] = []
    for projection, need, grad_output in zip(projections, needs, grad_outputs, strict=True):
        own_lows = [next(lows) for _ in projection.adapters]
        if grad_output is None:
            gradients += [None] * len(_flattened([projection])[1])
            continue
        gradients.append(project(grad_output.T, rows.T) if need.weight else None)
        gradients.append(grad_output.sum(0) if need.bias else None)
        for adapter, adapter_need, low in zip(projection.adapters, need.adapters, own_lows, strict=True):
            grad_a = None
            if adapter_need.a or grad_x:
                grad_low = project(grad_output, adapter.b.T).mul_(adapter.scale)
                grad_a = _down_gradients(rows, adapter, grad_low, grad_x, bool(adapter_need.a))
            gradients += [grad_a, project(grad_output.T, low.T) if adapter_need.b else None, None]

    of_sources: Sequence[Tensor | None] = [None] * len(sources)
    if grad_x:
        for projection, grad_output in zip(projections, grad_outputs, strict=True):
            if grad_output is not None:
                grad_x.add(grad_output, projection.dense_weight())
        total = grad_x.total.view(x.shape)
        of_sources = [total] if len(sources) == 1 else torch.autograd.grad(x, sources, total)
    return [*of_sources, *gradients, *[None] * (len(saved) - len(sources) - len(gradients))]


def _down_gradients(
    rows: Tensor, adapter: Adapter, grad_low: Tensor, grad_x: MatmulSum | None, needs_a: bool
) -> Tensor | None:
    """Returns that of `a`, and adds to that of the input."""
    a = adapter.a.detach()
    if adapter.mask is None:
        if grad_x:
            grad_x.add(grad_low, a)
        return project(grad_low.T, rows.T) if needs_a else None
    total, accumulate = grad_x.for_a_term() if grad_x else (None, False)
    grad_a = lora_down_grad(rows, a, _as_rows(adapter.mask), grad_low, total, accumulate)
    return grad_a if needs_a else None


def _all_plainly(ctx: Any, *saved: Any) -> list[Tensor]:
    sources, projections, _ = _unpacked(ctx, saved)
    x = sources[0] if len(sources) == 1 else SWIGLU.reference(*sources)
    return [_plainly(x, projection) for projection in projections]


def _plainly(x: Tensor, projection: Projection) -> Tensor:
    output = _nn.linear(x, projection.dense_weight(), projection.bias)
    for a, b, mask, scale in projection.adapters:
        output = output + _nn.linear(_nn.linear(x if mask is None else x * mask, a), b) * scale
    return output


def lora_by_matmuls(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    return project_each(x, [Projection(weight, bias, [Adapter(a, b, mask, scale)])])[0]


def _refuses(x: Tensor, *_: object) -> str | None:
    if not is_plain(x):
        return "torch.compile fuses this computation by itself"
    if is_selectively_checkpointed():
        return ForNow("selective checkpointing may keep the result of a matmul, so it cannot be updated in place")
    return None


LORA_KERNEL = Kernel("lora_linear", lora_by_matmuls, refuses=_refuses, composite=True)
"""A kernel for `lora_linear` that consists of PyTorch matmuls, so any backend can offer it."""
