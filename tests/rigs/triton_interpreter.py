"""Run the CUDA backend's Triton kernels on CPU tensors, in an interpreter that checks every address.

It compiles nothing, so it is quicker than the CUDA rig, and runs with any release of Triton and build of PyTorch.
"""

import collections
import os
import sys
import threading

assert "triton" not in sys.modules, "TRITON_INTERPRET has to be set before Triton is imported"
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from rigs.triton_arithmetic import Builder, around  # noqa: E402

launches = collections.Counter()  # by kernel name
_one_at_a_time = threading.Lock()  # the interpreter keeps a launch's state in globals


class Launch:
    spans = ()  # of the tensor arguments
    stores = ()  # the addresses of each store
    patched = frozenset()  # the modules for whose functions Triton's language has been patched


@around(interpreter, "_patch_lang")
def _(patch, function):
    """For speed. The interpreter would do it again at each call of a helper, which is most of a launch's time."""
    if function.__module__ in Launch.patched:
        return None
    Launch.patched |= {function.__module__}
    return patch(function)


@around(interpreter.GridExecutor, "_init_args_hst")
def _(to_host, executor, args, kwargs):
    args, kwargs = to_host(executor, args, kwargs)
    tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor) and t.numel()]
    Launch.spans = [(t.data_ptr(), t[(-1,) * t.dim()].data_ptr()) for t in tensors]
    if "spans_ptr" in executor.arg_names:  # a table of addresses and sizes
        addresses, sizes, *_ = args[executor.arg_names.index("spans_ptr")].tolist()
        Launch.spans += [(address, address + size - 1) for address, size in zip(addresses, sizes, strict=True)]
    return args, kwargs


@around(interpreter.GridExecutor, "__call__")
def _(launch, executor, *args, **kwargs):
    with _one_at_a_time, np.errstate(all="ignore"):  # a GPU does not warn of overflow
        launches[executor.fn.__name__] += 1
        Launch.stores, Launch.patched = [np.empty(0, np.uint64)], frozenset()
        launch(executor, *args, **kwargs)
        stored = np.concatenate(Launch.stores)
    assert len(np.unique(stored)) == len(stored), "an address is stored to twice in one launch"


def active_addresses(pointers, mask, access):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    within = np.zeros(addresses.shape, bool)
    for first, last in Launch.spans:
        within |= (first <= addresses) & (addresses <= last)
    assert within.all(), f"{access} out of bounds"
    return addresses


@around(Builder, "create_masked_load")
def _(load, builder, pointers, mask, *rest):
    active_addresses(pointers, mask, "load")
    return load(builder, pointers, mask, *rest)


@around(Builder, "create_masked_store")
def _(store, builder, pointers, values, mask, *rest):
    Launch.stores.append(active_addresses(pointers, mask, "store"))
    return store(builder, pointers, values, mask, *rest)
