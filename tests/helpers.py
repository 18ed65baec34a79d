import collections
import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import accel
from accel._dispatch._accuracy import maker, relative_error
from accel._dispatch._autograd import needs_of
from accel._dispatch._route import functions
from accel._dispatch._select import candidates_for, is_offered
from accel._registry._kernel import saved_by
from accel._registry._op import OPS, as_tuple

TESTS = Path(__file__).parent
FUNCTIONS = functions | {name: getattr(accel.ops, name) for name in accel.ops.__all__}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
DIFFERENTIABLE = {name: op for name, op in OPS.items() if op.differentiable}
each_differentiable_op = pytest.mark.parametrize("op", DIFFERENTIABLE.values(), ids=list(DIFFERENTIABLE))
_ON_TENSOR_CORES = {
    "varlen_attention",
    "prefix_attention",
    "decode_attention",
    "shared_decode_attention",
    "experts",
    "lora_down",
    "lora_down_grad",
}
_CALLED_BY_KERNELS = {"lora_linear": ("linear", "lora_down", "lora_down_grad")}


def on_demand(*values, unless=False, **options):
    """A case of a parametrised test that the default run leaves out."""
    return pytest.param(*values, marks=[] if unless else [pytest.mark.on_demand], **options)


slow_in_triton = pytest.mark.on_demand(rig="triton")  # which interprets each program of a kernel in Python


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


def lacks_tensor_cores(device):
    return torch.device(device).type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def is_too_old_for(name, device):
    """For every kernel of the op."""
    return name in _ON_TENSOR_CORES and lacks_tensor_cores(device)


def can_serve(name, device):
    return is_offered(name, torch.device(device)) and not is_too_old_for(name, device)


def kernels_for(op, device, backward=False):
    """With `backward`, only those that give gradients."""
    kernels = [candidate.kernel for candidate in candidates_for(op, torch.device(device))]
    return [kernel for kernel in kernels if not backward or kernel.backward or kernel.composite]


def refusals(op, device, args):
    """Empty if any of the op's kernels takes the call."""
    reasons = [kernel.refuses and kernel.refuses(*args) for kernel in kernels_for(op, device)]
    return reasons if all(reasons) else []


def parts_of(op):
    """The names of the ops that it is built from, and of theirs."""
    return {name for part in op.built_from for name in (part, *parts_of(OPS[part]))}


@contextlib.contextmanager
def served(op, backend, device="cpu", times=None, backward=False):
    """Requires that the backend's kernel for the op runs inside, or if it has none, those of the op's parts."""
    with kernel_calls(backend) as calls:
        yield
    if kernels_for(op, device, backward):
        outer = {name: count for name, count in calls.items() if name not in _CALLED_BY_KERNELS.get(op.name, ())}
        assert outer == {op.name: times or max(1, calls[op.name])}, fallbacks()
    else:
        assert calls.keys() <= {op.name, *parts_of(op)}
        assert calls, fallbacks()


def require_kernels(op, device):
    """Which ops a backend has kernels for is pinned in test_numerics."""
    if not any(kernels_for(OPS[name], device) for name in (op.name, *parts_of(op))):
        pytest.skip("the backend has no kernel for this op")
    if is_too_old_for(op.name, device):
        pytest.skip("its kernels need a newer GPU")


def usual_sample(op, device="cpu", dtype=torch.float32):
    """The first sample that the device's kernel takes, in bf16 if it does not take `dtype`."""
    both = zip(*(op.samples(maker(device, t)).values() for t in (dtype, torch.bfloat16)), strict=True)
    return next(args for pair in both for args in pair if not refusals(op, device, args))


def with_own_buffers(op, run):
    """`run` on copies of the arguments that the op writes, which then follow its results. Draws start from one seed."""

    def on_copies(*args):
        if op.random:
            torch.manual_seed(0)
        named = {name: a.clone() if name in op.writes else a for name, a in zip(op.parameters, args, strict=True)}
        return *as_tuple(run(*named.values())), *(named[name] for name in op.writes)

    return on_copies


def fallbacks(name=None):
    """Each as its cause and subject. The sentence is for people, and no test depends on its wording."""
    return {(each.cause, each.subject) for each in accel.status().fallbacks if name in (None, each.name)}


def causes(name=None):
    return {cause for cause, _ in fallbacks(name)}


def run_backward(kernel, op, args, results, frozen=False):
    """Directly, with the results for their own gradients. If `frozen`, only the input's gradient is needed."""
    values = dict(zip((*op.parameters, *op.outputs), (*args, *results), strict=True))
    needed = op.sum_of or op.differentiable[:1] if frozen else op.differentiable
    needs = needs_of(op, [name in needed for name in op.parameters])
    return kernel.backward(*results, *map(values.get, saved_by(kernel)), needs=needs)


def first_sample(op, make):
    return next(iter(op.samples(make).values()))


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


def start_script(folder, script, *arguments, **environment):
    (folder / "job.py").write_text(textwrap.dedent(script))
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", *arguments], cwd=folder, env=os.environ | environment, **options)


def finish(process):
    """The output and error streams of a process that has to succeed."""
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, out + err
    return out, err


def run_python(code, **environment):
    return finish(start_python(code, **environment))


def wrap_forward(module, before):
    """Runs `before` as a pre-hook with keywords would run, but from inside a wrapper, which no guard can see into."""
    forward = module.forward

    def wrapper(*args, **kwargs):
        args, kwargs = before(module, args, kwargs) or (args, kwargs)
        return forward(*args, **kwargs)

    module.forward = wrapper
