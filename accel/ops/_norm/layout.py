"""RMSNorm, and both norms after a residual, from one kernel that goes over rows."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from accel._dispatch._plan import Launch, Planned
from accel._registry._hooks import Kernel
from accel.ops._rows import allocator, has_even_rows

Planner = Callable[..., Launch]


def kernels(forward: Planner, backward: Planner, limits: Callable[[Tensor], str | None] | None = None) -> list[Kernel]:
    """The planners take the tensors that their launches will. Absent ones are None, and a bias means LayerNorm.

    `forward(x, residual, weight, bias, round_sum)` gives `launch(x, residual, weight, bias, y, total, eps)`.
    `backward(dy, dtotal, x, weight, centred, vectors)` gives `launch(dy, dtotal, x, weight, dx, eps)`, which returns
    the first `vectors` of the gradients of the weight and the bias.
    """

    def plain(x: Tensor, weight: Tensor, eps: float) -> Launch:
        run, new_y = forward(x, None, weight, None, True), allocator(x, torch.promote_types(x.dtype, weight.dtype))

        def launch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
            y = new_y()
            run(x, None, weight, None, y, None, eps)
            return y

        return launch

    def added(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, round_sum: bool) -> Launch:
        run, dtype = forward(x, residual, weight, bias, round_sum), torch.promote_types(x.dtype, residual.dtype)
        new_y, new_total = allocator(x, torch.promote_types(dtype, weight.dtype)), allocator(x, dtype)

        def launch(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
            y, total = new_y(), new_total()
            run(x, residual, weight, bias, y, total, eps)
            return y, total

        return launch

    def added_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> Launch:
        launch = added(x, residual, weight, None, round_sum)
        return lambda x, residual, weight, eps, _: launch(x, residual, weight, None, eps)

    def added_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Launch:
        return added(x, residual, weight, bias, True)

    def gradients(
        dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, *_: float, needs: Sequence[bool]
    ) -> Launch:
        centred, wanted = len(needs) == 3, any(needs[1:])
        run, new_dx = backward(dy, dtotal, x, weight, centred, wanted * (1 + centred)), allocator(x, x.dtype)

        def launch(dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, eps: float) -> Sequence[Tensor | None]:
            dx = new_dx()
            return dx, *(run(dy, dtotal, x, weight, dx, eps) or [None] * (1 + centred))

        return launch

    def refuses(x: Tensor, *_: object) -> str | None:
        return limits(x) if limits else None

    rows = partial(Planned, fits=has_even_rows)
    back = rows(gradients)
    return [
        Kernel("rms_norm", rows(plain), lambda dy, *rest, needs: back(dy, None, *rest, needs=needs), refuses=refuses),
        Kernel(
            "add_rms_norm",
            rows(added_rms),
            lambda *args, needs: back(*args[:5], needs=needs),
            refuses=lambda *args: refuses_unrounded_gradient(*args) or refuses(*args),
        ),
        Kernel(
            "add_layer_norm",
            rows(added_layer),
            lambda *args, needs: back(*args[:4], args[5], needs=needs),
            refuses=refuses,
        ),
    ]


def refuses_unrounded_gradient(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_sum: bool) -> str | None:
    if not round_sum and torch.is_grad_enabled() and any(t.requires_grad for t in (x, residual, weight)):
        return "its backward has only the rounded sum"
    return None
