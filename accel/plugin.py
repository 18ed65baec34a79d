"""All that a backend or a patch needs. docs/backends.md is the manual, and each name documents its parameters."""

from accel._dispatch._composite import matmul_into, refuse_second_derivative, sample_by_sample
from accel._dispatch._context import is_capturing, is_checking, is_plain
from accel._dispatch._plan import planned
from accel._dispatch._route import dispatch, find_op, register_op
from accel._dispatch._select import is_offered
from accel._registry._hooks import Backend, Patch, hookimpl
from accel._registry._kernel import ForNow, Gradients, Kernel, Needs, NoGain, saves
from accel._registry._op import Op
from accel._splicing._bare import Bypassed, is_bare
from accel._splicing._splice import splice
from accel._support._log import Unavailable

__all__ = [
    "Backend",
    "Bypassed",
    "ForNow",
    "Gradients",
    "Kernel",
    "Needs",
    "NoGain",
    "Op",
    "Patch",
    "Unavailable",
    "dispatch",
    "find_op",
    "hookimpl",
    "is_bare",
    "is_capturing",
    "is_checking",
    "is_offered",
    "is_plain",
    "matmul_into",
    "planned",
    "refuse_second_derivative",
    "register_op",
    "sample_by_sample",
    "saves",
    "splice",
]
