"""A GPU's arithmetic for Triton's interpreter, through its private API.

As shipped, it truncates to bf16, does arithmetic on bf16's bits as integers, and reads masked lanes as zero.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
BF16_NAN = 0x7FC0

# For speed. The interpreter would work out whether each integer operation overflows, and then drop the answer.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def around(owner, name):
    """Replace a method with the decorated function, which is given the old one first."""

    def replace(new):
        old = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: new(old, *args, **kwargs))

    return replace


_numpy_dtypes = {}


@around(interpreter, "_get_np_dtype")
def _(look_up, dtype):
    """For speed. The interpreter would build its table again for each operation."""
    if (name := dtype.scalar.name) not in _numpy_dtypes:
        _numpy_dtypes[name] = look_up(dtype)
    return _numpy_dtypes[name]


def is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def widened(handle):
    if not is_bf16(handle):
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def as_bf16(values):
    """To the nearest, and to the even one in a tie. In NumPy, since a dispatch mode would see PyTorch do it."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    nearest = (bits + (0x7FFF + (bits >> 16) % 2)) >> 16
    return Handle(np.where(np.isnan(values), BF16_NAN, nearest).astype(np.uint16), tl.bfloat16)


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


@around(Builder, "create_dot")
def _(dot, builder, a, b, *rest):
    return dot(builder, widened(a), widened(b), *rest)


@around(Builder, "create_masked_load")
def _(load, builder, pointers, mask, other, *rest):
    element = pointers.get_element_ty()
    if other is None and element.is_floating():  # on a GPU, masked lanes hold anything
        other = builder.cast_impl(Handle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), element)
    return load(builder, pointers, mask, other, *rest)


@around(interpreter, "_patch_lang_tensor")
def _(patch, tensor, scope):
    # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())
