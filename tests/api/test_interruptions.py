"""Ctrl-C and timeouts reach the caller, blame no kernel, and leave nothing half done."""

import itertools
import signal
import sys
import threading

import pytest
import torch
from transformers.models.qwen3_vl import modeling_qwen3_vl as upstream

import accel
from accel._guards import _source


@pytest.fixture
def time_out():
    """Runs a signal handler that raises, on the main thread."""

    def handler(*_):
        raise TimeoutError("the request timed out")

    before = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("during", ["load", "refuses", "check"])
def test_a_timeout_is_not_held_against_a_kernel(add_plugin, time_out, during):
    pending, seen = [during], threading.Event()

    def at(stage):
        if pending == [stage]:
            pending.clear()
            time_out()
            seen.wait(10)

    def forward(gate, up):
        at("check")
        return torch.nn.functional.silu(gate) * up

    def load():
        at("load")
        return [accel.Kernel("swiglu", forward, refuses=lambda *_: at("refuses"))]

    add_plugin(accel.Backend("mine", "cpu", load))
    x = torch.randn(4, 64)
    with pytest.raises(TimeoutError, match="the request timed out"):
        accel.ops.swiglu(x, x)
    seen.set()
    accel.ops.swiglu(x, x)
    assert [(k.state, k.calls) for k in accel.status().kernels if k.backend == "mine"] == [("active", 1)]


def test_a_kernels_own_timeout_is_held_against_it(add_plugin):
    def forward(*args):
        args = None  # noqa: F841  (as a frame may be found)
        raise TimeoutError("the driver hangs")

    add_plugin(accel.Backend("mine", "cpu", lambda: [accel.Kernel("swiglu", forward)]))
    accel.ops.swiglu(torch.randn(4, 64), torch.randn(4, 64))
    assert [k.state for k in accel.status().kernels if k.backend == "mine"] == ["off"]


def test_a_timeout_is_not_held_against_a_patch(add_plugin, time_out):
    add_plugin(accel.Patch("slow", upstream.__name__, lambda module: time_out() or threading.Event().wait(10)))
    with pytest.raises(TimeoutError):
        accel.patch_all(only="slow")


def interrupted(work, line):
    """Whether `work` got as far as its `line`th line in the patch engine, where Ctrl-C then strikes."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_globals["__name__"].rpartition(".")[2] not in ("_patching", "_splice"):
            return None
        # Not on leaving a `with`, where the interpreter handles no signal.
        if event == "line" and frame.f_code.co_name in ("_apply", "_add", "_withdraw", "__call__", "_install"):
            is_entry = frame.f_code.co_name == "_apply" and "entry" not in frame.f_locals
            if not is_entry and next(lines) == line:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("undoing", [False, True])
def test_ctrl_c_at_any_line_leaves_nothing_that_cannot_be_undone(undoing):
    def patch():
        accel.patch_all(only="packed_attention")

    for line in range(60):  # enough for a patch of two splices, and the one before it
        if undoing:
            patch()
        if not interrupted(accel.unpatch_all if undoing else patch, line):
            break
        accel.unpatch_all()
        assert [f for f in _source.swapped if is_accels(f)] == [], line
    assert line > 20


def is_accels(function):
    return function.__code__.co_filename.startswith(("<accel transformers", "<accel torch"))
