"""The public interface for plugins, which add backends, ops and patches. docs/internals/plugins.md is the manual.

An op is a small PyTorch function, called its reference, that defines a result. A backend provides kernels that compute
ops on one device type. A patch makes another library call an op. "Stock" means what runs without accel.

A plugin marks its functions `accel_backends` and `accel_patches` with the decorator `hookimpl`. `Gradients` is the
return type of a kernel's backward: a sequence with a tensor or None for each argument of the op.

The built-in backends use only this module and `accel.ops.layouts`. The built-in patches also use private helpers, which
other plugins cannot rely on.
"""

from accel._dispatch._composite import differentiable_backward, matmul_into, refuse_second_derivative, sample_by_sample
from accel._dispatch._conditions import is_capturing, is_checking, is_plain
from accel._dispatch._draws import generator_of_check
from accel._dispatch._plan import planned
from accel._dispatch._route import dispatch, find_op, register_op
from accel._dispatch._select import is_offered
from accel._graph import capture_stream
from accel._guards._bare import Bypassed, is_bare, why_not_bare
from accel._guards._modules import why_not_tolerated
from accel._guards._source import fingerprint, recognise
from accel._guards._trust import trust
from accel._registry._hooks import Backend, Patch, hookimpl
from accel._registry._kernel import ForNow, Gradients, Kernel, Needs, NoGain, saves
from accel._registry._op import Op
from accel._report._record import note_refusal
from accel._report._refusal import Refusal
from accel._splicing._verbs import reroute, rewrite, splice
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
    "Refusal",
    "Unavailable",
    "capture_stream",
    "differentiable_backward",
    "dispatch",
    "find_op",
    "fingerprint",
    "generator_of_check",
    "hookimpl",
    "is_bare",
    "is_capturing",
    "is_checking",
    "is_offered",
    "is_plain",
    "matmul_into",
    "note_refusal",
    "planned",
    "recognise",
    "refuse_second_derivative",
    "register_op",
    "reroute",
    "rewrite",
    "sample_by_sample",
    "saves",
    "splice",
    "trust",
    "why_not_bare",
    "why_not_tolerated",
]
