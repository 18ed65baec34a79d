"""A delta net's step."""

from collections.abc import Mapping
from functools import partial

import torch

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import delta_step_kernels


def _plan(file: str, dtypes: Mapping[str, torch.dtype], sizes: Mapping[str, float]) -> Launcher:
    macros: Macros = {name.upper(): dtype for name, dtype in dtypes.items()}
    return Launcher(file, "forward", macros, **sizes)


KERNELS = delta_step_kernels(partial(_plan, "conv_step"), partial(_plan, "delta_rule_step"))
