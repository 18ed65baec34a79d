"""Values for Triton's kernels. They are compiled and launched as ever, and interpreted from what reaches the driver.

So the interpreter sees the constants that the binary was compiled with, and the bytes that the launcher passed.
"""

import ctypes
import functools
import math
import re
import struct
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.compiler import compiler
from triton.runtime import JITFunction, interpreter

from rigs.cuda import driver
from rigs.triton_arithmetic import Builder, Handle, around

SLOT = 8  # bytes, in which the driver hands over each argument
SCRATCH_POINTERS = [8, 8]  # which Triton adds to every kernel's parameters
FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_sources = {}  # by the driver's handle
_language = threading.RLock()  # the interpreter replaces functions of triton.language, which the compiler reads


def _format(kind):
    return "Q" if kind.startswith("*") else FORMATS[kind]


@around(compiler.ASTSource, "make_ir")
def _(make_ir, *args, **kwargs):
    with _language:
        return make_ir(*args, **kwargs)


@around(compiler.CompiledKernel, "_init_handles")
def _(load, kernel):
    load(kernel)
    if kernel.function in _sources:
        return
    parameters = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    declared = [max(1, int(bits) // 8) for bits in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    passed = [struct.calcsize(_format(kind)) for kind in kernel.src.signature.values() if kind != "constexpr"]
    assert declared == passed + SCRATCH_POINTERS, f"{kernel.name} takes {declared} bytes, and is passed {passed}"
    _sources[kernel.function] = kernel.src
    sizes = (ctypes.c_int * len(passed))(*passed)
    driver.library.rig_declare_triton_kernel(ctypes.c_void_p(kernel.function), len(sizes), sizes)


@around(Builder, "create_int_to_ptr")
def _(cast, builder, addresses, kind):
    """An address from a table is the device's, as a pointer among the arguments is."""
    return cast(builder, Handle(addresses.data + driver.TO_HOST, addresses.dtype), kind)


def _constant(source, index):
    value = source.constants[index,]
    if type(value) is int and not source.fn.params[index].is_constexpr:  # a number that Triton compiled in, for being 1
        return interpreter._implicit_cvt(value)
    return value.value if isinstance(value, tl.constexpr) else value


def _arguments(source, address, gpu):
    named = {}
    for index, (name, kind) in enumerate(source.signature.items()):
        if kind == "constexpr":
            named[name] = _constant(source, index)
            continue
        [value] = struct.unpack_from(_format(kind), ctypes.string_at(address, SLOT))
        address += SLOT
        multiple = dict((source.attrs or {}).get((index,), ())).get("tt.divisibility")
        assert not multiple or value % multiple == 0, f"{name} was compiled as a multiple of {multiple}"
        if kind.startswith("*") and value:
            assert driver.library.rig_place_of(ctypes.c_void_p(value)) == gpu, f"{name} is not on cuda:{gpu}"
            value += driver.TO_HOST
        dtype = tl.str_to_ty(kind, None)
        named[name] = tl.tensor(Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)
    return named


def _is_left_out(source, grid):
    """A dry run computes only a few integers, such as the lengths that a compiled model hands to the host."""
    has_floats = any(kind.startswith(("*fp", "*bf")) for kind in source.signature.values())
    return driver.DRY and (has_floats or math.prod(grid) > 4)


@functools.cache
def _in_python(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _interpret(kernel, grid, arguments):
    builder = interpreter.interpreter_builder
    with _language, np.errstate(all="ignore"):
        # It patches the modules that a kernel's globals hold. Triton's own functions, such as `tl.sum`, use `core`.
        patched = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        patched.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _in_python(self.fn)(*args, **kwargs))
        try:
            builder.set_grid_dim(*grid)
            for program in np.ndindex(*grid):
                builder.set_grid_idx(*program)
                kernel(**arguments)
        finally:
            patched.restore()


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_int, ctypes.c_int
)
def _on_launch(handle, grid, address, gpu, run):
    try:
        arguments = _arguments(_sources[handle], address, gpu)
        if run and not _is_left_out(_sources[handle], grid[:3]):
            _interpret(_sources[handle].fn, grid[:3], arguments)
    except BaseException:  # it cannot cross the driver, which reports a CUDA error instead
        traceback.print_exc()
        return True
    return False


driver.library.rig_interpret_with(_on_launch)
