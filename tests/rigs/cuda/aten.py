"""Gives values to each of ATen's CUDA kernels (see operators.cpp). It is imported right after PyTorch."""

import contextlib
import ctypes
import functools
import os

import torch
from torch.utils._pytree import tree_map_only

from rigs.cuda import attention, driver, dropout, operator_formulas  # noqa: F401  (they define formulas)
from rigs.cuda.formula import operators, overload

LAUNCH_NOTHING = {"resize_", "set_", "record_stream", "_local_scalar_dense", "_fused_sdp_choice"}
if driver.DRY:
    LAUNCH_NOTHING.add("_assert_async")  # by which `multinomial` would reject the values that were left out
# Their host code reads what their own kernel wrote.
ON_THE_HOST = ["equal", "nonzero", "_unique", "_unique2", "unique_consecutive", "unique_dim"]
_overrides = torch.library.Library("aten", "IMPL")


def _on_the_host(op, x, *args, **kwargs):
    """Copying the inputs is a host-device sync, as the real one has."""
    results = op(*tree_map_only(torch.Tensor, lambda t: t.to("cpu"), (x, *args)), **kwargs)
    return tree_map_only(torch.Tensor, lambda t: t.to(x.device, non_blocking=True), results)


def _cuda_kernels():
    yield "copy_"  # one kernel serves every device
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            yield name.removeprefix("aten::")


@contextlib.contextmanager
def without_stderr():
    """PyTorch's C++ warns that a kernel is being overridden."""
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2), "w") as stderr:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


with without_stderr():
    for name in list(_cuda_kernels()):
        packet, _, variant = name.partition(".")
        if name in ON_THE_HOST:
            _overrides.impl(name, functools.partial(_on_the_host, overload(name)), "CUDA")
        elif packet not in LAUNCH_NOTHING:
            *_, tags = torch._C._get_operation_overload(f"aten::{packet}", variant)
            is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name  # without dropout
            operators.rig_give_values(b"aten", packet.encode(), variant.encode(), ctypes.c_bool(is_random))
