import torch
from torch import Tensor

from accel.backends.cpu.launch import Launcher
from accel.ops.layouts import Rows
from accel.plugin import Gradients, Kernel, Needs, planned, saves


def _plan(logits: Tensor, temperature: float, entropy: bool) -> Launcher:
    rows, vocab_size = logits.shape
    return Launcher(
        "cross_entropy",
        "cross_entropy",
        {"X": logits.dtype},
        scale=1 / temperature,
        rows=rows,
        vocab_size=vocab_size,
        stride=logits.stride(0),
        entropy=entropy,
    )


@planned(_plan, logits=Rows.are_dense)
@saves("logits", "labels", "temperature", "entropy")
def cross_entropy_forward(
    launcher: Launcher, logits: Tensor, labels: Tensor, temperature: float, entropy: bool
) -> Tensor:
    out = logits.new_empty(len(logits), 1 + entropy, dtype=torch.float32)
    launcher.launch(logits=logits, labels=labels, out=out)
    return out


@planned(_plan, logits=Rows.are_dense)
def cross_entropy_backward(
    launcher: Launcher,
    grad_output: Tensor,
    logits: Tensor,
    labels: Tensor,
    temperature: float,
    entropy: bool,
    *,
    needs: Needs,
) -> Gradients:
    grad_logits = logits.new_empty(logits.shape)
    launcher.launch(logits=logits, labels=labels, grad_output=grad_output, out=grad_logits)
    return grad_logits, None, None, None


KERNEL = Kernel("cross_entropy", cross_entropy_forward, cross_entropy_backward)
