"""Declaring the formula of an operator that the CPU lacks, or computes otherwise than a GPU."""

import ctypes

import torch

from rigs.cuda import driver

operators = ctypes.PyDLL(driver.OPERATORS)
_formulas = torch.library.Library("rig", "DEF")


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def formula(*names):
    """The function gets all the operator's arguments by name, with `x` for `self`, as tensors of the CPU.

    It returns the operator's first results, in any dtype. The others stay unwritten, and so does one given as None.
    """

    def declare(function):
        for name in names:
            schema = overload(name)._schema
            _formulas.define(str(schema).removeprefix("aten::"))
            _formulas.impl(name, _by_schema(schema, function), "CompositeExplicitAutograd")
        return function

    return declare


def _by_schema(schema, function):
    defaults = {"x" if each.name == "self" else each.name: each.default_value for each in schema.arguments}
    blanks = [torch.empty(0) if isinstance(each.type, torch.TensorType) else 0 for each in schema.returns]

    def call(*args, **kwargs):
        results = function(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        if len(blanks) == 1:
            return results
        given = [blank if result is None else result for result, blank in zip(results, blanks, strict=False)]
        return *given, *blanks[len(given) :]

    return call


def widened(value):
    """A GPU computes 16-bit floats in fp32."""
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_narrow else value
