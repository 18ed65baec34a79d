"""Threads, child processes, faulty kernels for every op, and tensors of over 2**31 elements."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map

import accel
from accel import Backend, Kernel
from accel._dispatch._accuracy import compare, maker
from accel._models import tiny_model
from accel._registry._op import OPS
from accel.backends.cpu import build
from helpers import FUNCTIONS, assert_close, each_op, first_sample, kernel_calls, on_demand, run_python


@pytest.fixture
def race():
    """Starts the jobs together, on threads that switch often, and returns their results."""

    def run(*jobs):
        start = threading.Barrier(len(jobs))
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job: (start.wait(), job())[1], jobs))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield run
    sys.setswitchinterval(interval)


def test_threads_racing_to_build_and_check_a_kernel(race, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build.library.cache_clear()
    args = tuple(maker("cpu", torch.float32)(2, 3, 202))  # of a width that is not checked yet
    results = race(*[lambda: accel.ops.swiglu(*args)] * 3)
    assert_close(results, [OPS["swiglu"].reference(*args)] * 3)
    assert not accel.status().fallbacks
    assert [entry.suffix for entry in (tmp_path / "accel").iterdir()] == [".bin"]


def test_threads_patching_while_others_run_the_model(race):
    model, batch = tiny_model.build().eval(), tiny_model.batch()
    forward = torch.no_grad()(lambda: model(**batch).logits)
    stock, attention = forward(), type(model.model.language_model.layers[0].self_attn).forward
    code, flipping = attention.__code__, [1, 2]

    def flip(**options):
        try:
            accel.patch_all(strict=True, **options)
            accel.unpatch_all()
        finally:
            flipping.pop()

    def run():
        assert_close(forward(), stock, 1e-4)
        while flipping:
            assert_close(forward(), stock, 1e-4)

    race(flip, lambda: flip(skip="text_norm_rotary"), run, run)
    assert attention.__code__ is code
    race(accel.patch_all, accel.patch_all)
    with kernel_calls("cpu") as calls:
        assert_close(forward(), stock, 1e-4)
    assert calls["norm_rotary_qk"] == 2


CHILD = """
import accel, torch

def work(x, weight):
    torch.set_num_threads(1)  # as a DataLoader's worker does, since OpenMP's threads are gone
    x = torch.tensor(x, requires_grad=True)  # so that a first-use check is due
    result = accel.ops.rms_norm(x, torch.tensor(weight), 0.1)
    accel.ops.swiglu(x, x)
    calls = {kernel.op: kernel.calls for kernel in accel.status().kernels if kernel.calls}
    accel.unpatch_all()  # takes the lock
    return result.tolist(), calls
"""


@pytest.mark.parametrize("method", ["fork", on_demand("spawn")])
def test_a_child_of_a_patched_process(tmp_path, method):
    """A forked child inherits the options and the loaded kernels, and a spawned one starts afresh."""
    (tmp_path / "child.py").write_text(CHILD)
    run_python(f"""
        import multiprocessing, sys, accel, torch
        sys.path.insert(0, {str(tmp_path)!r})
        from child import work

        torch.set_num_threads(2)
        accel.patch_all(skip="swiglu")
        x, weight = torch.randn(2000, 128), torch.randn(128)
        expected = accel.ops.rms_norm(x, weight, 0.1)
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            result, calls = pool.apply_async(work, (x.tolist(), weight.tolist())).get(300)
        torch.testing.assert_close(torch.tensor(result), expected)
        assert calls == {{"rms_norm": 2}} if {method == "fork"} else calls == {{"rms_norm": 1, "swiglu": 1}}
    """)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers_run_the_patched_model():
    norm, x = tiny_model.build().model.language_model.norm.requires_grad_(False), torch.randn(4, 9, 128)
    stock = norm(x)
    accel.patch_all(strict=True)

    def collate(rows):
        with kernel_calls("cpu") as calls:
            result = norm(torch.stack(rows))
        return result, dict(calls)

    loader = torch.utils.data.DataLoader(x, 4, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    ((result, calls),) = loader
    assert_close(result, stock)
    assert calls == {"rms_norm": 1}


def slightly_off(results):
    return tree_map(lambda t: t * 1.001 if t.is_floating_point() else t.roll(1), results)


def with_wrong_gradients(results):
    return tree_map(lambda t: t + (t - t.detach()) / 1000 if t.is_floating_point() else t, results)


def raising(results):
    raise RuntimeError("illegal instruction")


@each_op
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(slightly_off, "the result"), (with_wrong_gradients, "error of the gradient"), (raising, "illegal")],
)
def test_every_ops_first_use_check_catches_a_faulty_kernel(add_plugin, op, fault, reason):
    if fault is with_wrong_gradients and not op.differentiable:
        pytest.skip("its kernels give no gradients")
    faulty = Kernel(op.name, lambda *args: fault(op.reference(*args)), composite=True)
    add_plugin(Backend("new", "cpu", lambda: [faulty]))
    compare(op, FUNCTIONS[op.name], first_sample(op, maker("cpu", torch.float32)), backward=True)
    (verdict,) = (kernel for kernel in accel.status().kernels if kernel.backend == "new")
    assert (verdict.state, verdict.calls) == ("off", 0)
    assert reason in verdict.reason


def test_a_kernel_that_raises_after_its_check_is_heard(add_plugin):
    def forward(gate, up):
        return (raising if len(gate) == 7 else lambda result: result)(OPS["swiglu"].reference(gate, up))

    add_plugin(Backend("new", "cpu", lambda: [Kernel("swiglu", forward)]))
    with pytest.raises(RuntimeError, match="illegal instruction"):
        accel.ops.swiglu(*torch.ones(2, 7, 8))


@pytest.mark.on_demand
@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rotary_mul", "norm_rotary_qk", "linear"])
def test_a_result_of_over_two_billion_elements(name):
    """One row, repeated, so that only the result takes memory: 4.3 GB."""
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 7e9:
        pytest.skip("there is too little memory")
    make, op = maker("cpu", torch.bfloat16), OPS[name]
    x, weight, table, narrow = make(1, 2048), make(2048), make(1, 128).cos(), make(1, 2)

    def inputs(rows):
        wide, heads = x.expand(rows, -1), x.view(1, 16, 128).expand(rows, -1, -1)
        tables = [table.expand(rows, -1)] * 2
        return {
            "rms_norm": (wide, weight, 1e-6),
            "swiglu": (wide, wide),
            "rotary_mul": (heads, table, table),
            "norm_rotary_qk": (heads, heads[:, :1], weight[:128], weight[:128], *tables, 1e-6),
            "linear": (narrow.expand(rows, -1), torch.stack([weight, x[0]], 1), None),
        }[name]

    with kernel_calls("cpu") as calls:
        result, expected = FUNCTIONS[name](*inputs(2**20 + 2)), op.reference(*inputs(1))
    if len(op.outputs) > 1:
        result, expected = result[0], expected[0]
    assert (calls, result.numel() > 2**31) == ({name: 1}, True)
    for row in (0, 2**20 - 1, 2**20, -1):
        assert_close(result[row], expected[0], 1e-2)
