"""Cross entropy from one kernel that goes over rows, and that writes their gradient instead if it is given one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel._dispatch._plan import Launch, Planned
from accel._registry._hooks import Kernel
from accel.ops._rows import allocator, has_dense_rows


def kernel(plan: Callable[[Tensor, bool, bool], Launch]) -> Kernel:
    """`plan(logits, entropy, backward)` gives `launch(logits, labels, upstream or None, out, 1 / temperature)`."""

    def forward(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Launch:
        run = plan(logits, entropy, False)

        def launch(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
            out = logits.new_empty(len(logits), 1 + entropy, dtype=torch.float32)
            run(logits, labels, None, out, 1 / temperature)
            return out

        return launch

    def backward(
        upstream: Tensor, logits: Tensor, labels: Tensor, temperature: float, entropy: bool, *, needs: Sequence[bool]
    ) -> Launch:
        run, new_out = plan(logits, entropy, True), allocator(logits, logits.dtype)

        def launch(upstream: Tensor, logits: Tensor, labels: Tensor, temperature: float, _: bool) -> tuple[Tensor]:
            out = new_out()
            run(logits, labels, upstream, out, 1 / temperature)
            return (out,)

        return launch

    return Kernel(
        "cross_entropy",
        Planned(forward, Tensor.is_contiguous, {0: has_dense_rows}),
        Planned(backward, Tensor.is_contiguous, {1: has_dense_rows}),
    )
