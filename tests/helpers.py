import collections
import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import accel
from accel._accuracy import relative_error
from accel.ops._rotary import rotary_qk

TESTS = Path(__file__).parent
FUNCTIONS = {name: getattr(accel.ops, name) for name in accel.ops.__all__} | {"rotary_qk": rotary_qk}


@contextlib.contextmanager
def kernel_calls(backend):
    """Yields a counter, which on exit holds the calls that the backend's kernels served, by op."""

    def count():
        totals = collections.Counter()
        for kernel in accel.status().kernels:
            totals[kernel.op] += kernel.calls * (kernel.backend == backend)
        return totals

    calls, before = collections.Counter(), count()
    yield calls
    calls.update(count() - before)


def one_call(op, target):
    """What a single call to `op` should count."""
    return {"rotary_mul": 2} if (op, target.backend) == ("rotary_qk", "npu") else {op: 1}


def fallback_reasons(name=None):
    return " | ".join(f.reason for f in accel.status().fallbacks if name in (None, f.name))


def first_sample(op, make):
    return next(iter(op.samples(make).values()))


def needing_gradients(op, args):
    return tuple(a.detach().requires_grad_() if i < op.differentiable else a for i, a in enumerate(args))


def assert_close(value, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        assert value.keys() == expected.keys()
        errors = {name: relative_error(value[name], expected[name]) for name in expected}
        assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
    elif isinstance(expected, torch.Tensor):
        assert (value.dtype, value.shape) == (expected.dtype, expected.shape)
        assert relative_error(value, expected) <= tolerance
    elif expected is None:
        assert value is None
    else:
        for pair in zip(value, expected, strict=True):
            assert_close(*pair, tolerance)


def start_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """The output and error streams of a process that has to succeed."""
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, out + err
    return out, err


def run_python(code, **environment):
    return finish(start_python(code, **environment))
