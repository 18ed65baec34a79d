"""On the CPU, dropout draws with `bernoulli_`, which takes the same numbers whatever the dtype that it fills."""

import torch
from torch import Tensor

from accel.plugin import Kernel, generator_of_check


def dropout_mask_by_bernoulli(x: Tensor, p: float, in_float32: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - p, generator=generator_of_check())


KERNEL = Kernel("dropout_mask", dropout_mask_by_bernoulli, composite=True)
