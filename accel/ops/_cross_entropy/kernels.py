"""The forward and backward of cross entropy, for a backend that has one launch for both."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel.ops._rows import Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves

Launch = Callable[..., None]


@saves("logits", "labels", "temperature", "entropy")
def cross_entropy_forward(launch: Launch, logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
    out = logits.new_empty(len(logits), 1 + entropy, dtype=torch.float32)
    launch(logits=logits, labels=labels, out=out)
    return out


def cross_entropy_backward(
    launch: Launch, grad_out: Tensor, logits: Tensor, labels: Tensor, temperature: float, entropy: bool, *, needs: Needs
) -> Gradients:
    grad_logits = logits.new_empty(logits.shape)
    launch(logits=logits, labels=labels, grad_output=grad_out, out=grad_logits)
    return grad_logits, None, None, None


def cross_entropy_kernel(plan: Callable[..., Launch]) -> Kernel:
    """Returns the kernel of `cross_entropy`, built from a backend's launch.

    Args:
        plan: A function that returns the launch. As with `planned`, it receives the op's arguments that it has
            parameters for. The launch takes `logits`, `labels` and `out` by name. It writes the losses to `out`, or the
            gradient of the logits if it is also given `grad_output`.
    """
    with_plan = planned(plan, logits=Rows.are_dense)
    return Kernel("cross_entropy", with_plan(cross_entropy_forward), with_plan(cross_entropy_backward))
