"""Run the CUDA backend on CPU tensors in Triton's interpreter, made as strict as a GPU, or stricter.

As shipped, the interpreter truncates to bf16, does arithmetic on bf16's bits as integers, reads masked
lanes as zero, and checks no address. This uses its private API, so the rig has tests of its own.
"""

import collections
import os
import sys

assert "triton" not in sys.modules, "TRITON_INTERPRET has to be set before Triton is imported"
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
launches = collections.Counter()  # by kernel name


class Launch:
    spans = ()  # of the tensor arguments
    stores = ()  # the addresses of each store


def around(owner, name):
    """Replace a method with the decorated function, which is given the old one first."""

    def replace(new):
        old = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: new(old, *args, **kwargs))

    return replace


def is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def widened(handle):
    if not is_bf16(handle):
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def as_bf16(values):
    rounded = torch.tensor(np.asarray(values, np.float32), device="cpu").bfloat16()
    return Handle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


@around(Builder, "cast_impl")
def _(cast, builder, source, target):
    source = widened(source)
    return as_bf16(source.data) if target.scalar == tl.bfloat16 else cast(builder, source, target)


@around(Builder, "binary_op")
def _(binary_op, builder, left, right, operation):
    result = binary_op(builder, widened(left), widened(right), operation)
    if result.data.dtype == bool:  # it has the operands' type, and Triton 3.9 refuses the mask that is splat from that
        return Handle(result.data, tl.int1)
    return as_bf16(result.data) if is_bf16(left) else result


Builder.get_bf16 = lambda builder, value: as_bf16([value])


@around(interpreter, "_patch_lang_tensor")
def _(patch, tensor, scope):
    # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


@around(interpreter.GridExecutor, "_init_args_hst")
def _(to_host, executor, args, kwargs):
    args, kwargs = to_host(executor, args, kwargs)
    tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor) and t.numel()]
    Launch.spans = [(t.data_ptr(), t[(-1,) * t.dim()].data_ptr()) for t in tensors]
    return args, kwargs


@around(interpreter.GridExecutor, "__call__")
def _(launch, executor, *args, **kwargs):
    launches[executor.fn.__name__] += 1
    Launch.stores = [np.empty(0, np.uint64)]
    with np.errstate(all="ignore"):  # a GPU does not warn of overflow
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
def _(load, builder, pointers, mask, other, *rest):
    active_addresses(pointers, mask, "load")
    element = pointers.get_element_ty()
    if other is None and element.is_floating():  # on a GPU, masked lanes hold anything
        other = builder.cast_impl(Handle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), element)
    return load(builder, pointers, mask, other, *rest)


@around(Builder, "create_masked_store")
def _(store, builder, pointers, values, mask, *rest):
    Launch.stores.append(active_addresses(pointers, mask, "store"))
    return store(builder, pointers, values, mask, *rest)


@around(Builder, "create_dot")
def _(dot, builder, a, b, *rest):
    return dot(builder, widened(a), widened(b), *rest)
