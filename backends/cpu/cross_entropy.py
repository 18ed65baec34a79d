from collections.abc import Callable

from torch import Tensor

from accel.backends.cpu.launch import Launcher
from accel.ops.layouts import cross_entropy_kernel


def _plan(logits: Tensor, temperature: float, entropy: bool) -> Callable[..., None]:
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
    ).launch


KERNEL = cross_entropy_kernel(_plan)
