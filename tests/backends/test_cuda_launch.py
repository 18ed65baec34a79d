"""Launches of a kept binary, against Triton's own."""

import contextlib
import functools

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import driver

from accel._registry._op import OPS, as_tuple
from accel.backends import cuda
from accel.backends.cuda.launch import Launcher
from accel.backends.cuda.swiglu import swiglu_forward_kernel
from helpers import on_demand, run_backward, usual_sample
from rigs.triton_compiler import compiling_for, lend_a_generator
from rigs.triton_samples import copy_eight

KERNELS = [kernel for kernel in cuda.kernels() if not kernel.composite]


@pytest.fixture
def launches():
    with compiling_for(90) as launches:
        yield launches


@pytest.mark.parametrize("kernel", [on_demand(k, unless=k.op == "swiglu", id=k.op) for k in KERNELS])
def test_the_driver_gets_what_triton_would_give_it(kernel, launches, monkeypatch):
    def three_ways(self, **tensors):
        self.kernel[(self.programs,)](*self.with_tensors(tensors), **self.options)
        self.kept = None
        launch(self, **tensors)  # finds the binary
        launch(self, **tensors)

    launch = Launcher.launch
    monkeypatch.setattr(Launcher, "launch", three_ways)
    lend_a_generator(monkeypatch)
    driver.active.stream = 7
    op = OPS[kernel.op]
    args = usual_sample(op, dtype=torch.bfloat16)
    results = as_tuple(kernel.forward(*args))
    if kernel.backward:
        run_backward(kernel, op, args, results)
    assert len(launches) >= (6 if kernel.backward else 3)
    for own, *kept in zip(launches[::3], launches[1::3], launches[2::3], strict=True):
        assert [(launch, launch.call) for launch in kept] == [(own, own.call)] * 2


def test_a_kept_binary_follows_the_stream_and_is_not_searched_for(launches, monkeypatch):
    run, x = Launcher(copy_eight, 1, loaded=8), torch.ones(8)
    run.launch(source=x, target=x)
    monkeypatch.setattr(copy_eight, "run", None)
    driver.active.stream = 5
    run.launch(source=x, target=x)
    assert [launch.call[1] for launch in launches] == [0, 5]


@pytest.mark.parametrize("offsets", [(0, 1, 0), (1, 0, 1)])
def test_a_misaligned_pointer_gets_the_binary_that_triton_would_choose(launches, offsets):
    sizes = {"rows": 1, "width": 1024, "gate_stride": 1024, "up_stride": 1024, "ROWS": 1, "COLUMNS": 1024}
    run, x = Launcher(swiglu_forward_kernel, 1, **sizes), torch.ones(1025)
    for offset in offsets:
        run.launch(gate=x, up=x[offset:], out=x)
        swiglu_forward_kernel[(1,)](x, x[offset:], x, **sizes)
    assert launches[::2] == launches[1::2]
    assert launches[0] != launches[2]


def test_a_launch_happens_with_the_tensors_device_current(launches, monkeypatch):
    gpu = driver.active

    @contextlib.contextmanager
    def device(index):
        before, gpu.index = gpu.index, index
        yield
        gpu.index = before

    class OnCard3(torch.Tensor):
        def get_device(self):
            return 3

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(gpu, "get_current_stream", lambda device: (device[1], gpu.index))
    run, x, indices = Launcher(copy_eight, 1, loaded=8), torch.ones(8).as_subclass(OnCard3), [0, 0, 3, 1]
    for gpu.index in indices:
        run.launch(source=x, target=x)
    assert [launch.call[1] for launch in launches] == [(3, 3)] * len(indices)
    assert gpu.index == 1


def test_grouped_matmuls_search_for_their_binary_once(launches, monkeypatch):
    from accel.backends.cuda import grouped, launch

    monkeypatch.setattr(launch, "_kept_launcher", functools.cache(launch._kept_launcher.__wrapped__))
    rows, weight = torch.ones(8, 32, dtype=torch.bfloat16), torch.ones(2, 32, 32, dtype=torch.bfloat16)
    for _ in range(2):
        grouped._OURS.multiply(rows, weight, torch.tensor([3, 8], dtype=torch.int32))
        grouped._OURS.outer(rows, rows, torch.tensor([3, 8], dtype=torch.int32))
        for kernel in (grouped.grouped_multiply, grouped.grouped_outer):
            monkeypatch.setattr(kernel, "run", None)
    assert len(launches) == 4
    assert launches[:2] == launches[2:]


def test_a_profilers_hook_gets_the_launch_whenever_it_was_added(launches, monkeypatch):
    from triton import knobs

    def launcher_cls(source, metadata):
        return lambda x, y, z, stream, binary, packed, described, on_entry, *_: on_entry and on_entry(described)

    monkeypatch.setattr(driver.active, "launcher_cls", launcher_cls)
    run, x, seen = Launcher(copy_eight, 1, loaded=7, num_warps=1), torch.ones(8), []
    run.launch(source=x, target=x)
    knobs.runtime.launch_enter_hook.add(hook := lambda described: seen.append(described.get()["name"]))
    try:
        run.launch(source=x, target=x)
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)
    run.launch(source=x, target=x)
    assert seen == ["copy_eight"]
