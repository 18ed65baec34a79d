"""The projections of a few rows, and the race that chooses them, with a stand-in for the GPU's clock."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

import accel
from accel._dispatch import _select
from accel._dispatch._accuracy import compare, maker
from accel._models import tiny_model
from accel._registry._op import OPS, as_tuple
from accel.backends.cuda import linear, linear_choice, timing
from accel.backends.cuda.linear import NARROW, ONE_ROW, WIDE
from helpers import FUNCTIONS, assert_close, fallbacks, kernel_calls, on_demand

in_the_interpreter = pytest.mark.rig("triton")
each_projection = pytest.mark.parametrize("name", ["linear_qkv", "linear_swiglu"])


def inputs(name, rows, size=40, width=32, dtype=torch.bfloat16, device="cpu"):
    make, sizes = maker(device, dtype), (size, 9, 6) if name == "linear_qkv" else (size, size)
    return make(rows, 1, width), *(make(n, width) / width**0.5 for n in sizes)


def serving(name, args):
    """Requires stock's result, and names the kernels that gave it."""
    before = {kernel.name: kernel.calls for kernel in accel.status().kernels}
    assert_close(FUNCTIONS[name](*args), OPS[name].reference(*args), 5e-3)
    return {k.name for k in accel.status().kernels if k.op == name and k.calls > before.get(k.name, 0)}


@pytest.fixture
def clock(monkeypatch):
    """CPU tensors are raced as a GPU's are, with the `times` that a test sets. Stock is None."""
    clock = SimpleNamespace(times={None: 10, NARROW: 8, WIDE: 9, ONE_ROW: 9}, races=[])

    def gpu_times(contenders, device):
        clock.races.append(set(contenders))
        if isinstance(clock.times, Exception):
            raise clock.times
        return {name: clock.times[name] for name in contenders}

    monkeypatch.setattr(linear_choice, "gpu_times", gpu_times)
    monkeypatch.setattr(linear_choice, "_has_gpu", lambda x: True)
    monkeypatch.setattr(linear_choice, "_SMALL", 32)  # since the interpreter is slow

    def forget():
        for projection in (linear_choice.QKV, linear_choice.SWIGLU):
            projection.winners.clear()
        for key in [key for key in _select.candidates if key[0].startswith("linear_")]:
            del _select.candidates[key]
        _select.switch_off(None)

    forget()
    yield clock
    forget()


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@in_the_interpreter
@each_projection
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
@pytest.mark.parametrize(
    ("tile", "rows", "size", "width"),
    [
        ("one_row", 1, 10, 1100),
        ("narrow", 1, 40, 300),
        ("narrow", 17, 40, 300),
        ("wide", 9, 70, 140),
        ("wide", 32, 70, 140),
    ],
)
def test_each_tile_rounds_where_stock_does(name, dtype, tile, rows, size, width):
    kernel = next(kernel for kernel in linear_choice.KERNELS if kernel.name == f"{name}_{tile}")
    args = inputs(name, rows, size, width, dtype)
    for value, stock in zip(as_tuple(kernel.forward(*args)), as_tuple(OPS[name].reference(*args)), strict=True):
        assert_close(value, stock, 1e-3)
        assert value.is_contiguous()
        assert (value != stock).float().mean() < 0.03


@in_the_interpreter
@each_projection
def test_without_a_gpu_a_few_rows_take_the_kernel(name):
    assert serving(name, inputs(name, 8)) == {f"{name}_narrow"}
    assert not serving(name, inputs(name, 9))
    assert not fallbacks()


@in_the_interpreter
@pytest.mark.parametrize(
    ("name", "rows", "times", "winner"),
    [
        ("linear_qkv", 1, {ONE_ROW: 7}, "one_row"),
        ("linear_swiglu", 1, {}, "narrow"),
        ("linear_qkv", 2, {ONE_ROW: 7}, "narrow"),
        ("linear_swiglu", 32, {WIDE: 7}, "wide"),
        ("linear_swiglu", 4, {None: 8.2}, None),
        ("linear_qkv", 4, {None: 5}, None),
    ],
    ids=["one row", "one row, whose probe is large", "two rows", "many rows", "a narrow margin", "stock is faster"],
)
def test_a_clear_winner_is_checked_and_serves(clock, name, rows, times, winner):
    clock.times |= times
    random_state = torch.get_rng_state()
    expected = {f"{name}_{winner}"} if winner else set()
    assert serving(name, inputs(name, rows)) == expected
    assert {k.name for k in accel.status().kernels if k.op == name and k.state == "active"} == expected
    assert clock.races == [{None, NARROW, ONE_ROW if rows == 1 else WIDE}], "the probe is not raced"
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not fallbacks()


@in_the_interpreter
def test_below_ampere_only_the_tile_without_tensor_cores_runs(clock, monkeypatch):
    monkeypatch.setattr("accel.backends.cuda.launch.capability", lambda device: (7, 5))
    assert serving("linear_qkv", inputs("linear_qkv", 1)) == {"linear_qkv_one_row"}
    for size in (20, 40):  # untimed, and timed
        assert not serving("linear_qkv", inputs("linear_qkv", 2, size))
    assert clock.races == [{None, ONE_ROW}]


@in_the_interpreter
def test_one_race_for_each_bucket_shape_and_dtype(clock):
    clock.times[None] = 1
    cases = [(2, {}, 1), (8, {}, 1), (9, {}, 2), (16, {}, 2), (33, {}, 2), (2, {"size": 48}, 3)]
    for rows, more, races in [*cases, (2, {"dtype": torch.float16}, 4), (2, {"dtype": torch.float32}, 4)]:
        accel.unpatch_all()  # which forgets the routes
        assert not serving("linear_qkv", inputs("linear_qkv", rows, **more))
        assert len(clock.races) == races


@in_the_interpreter
def test_a_winner_that_is_wrong_is_switched_off(clock, monkeypatch):
    monkeypatch.setattr(linear.Launcher, "launch", lambda self, q, k, v, **_: [t.zero_() for t in (q, k, v)])
    assert not serving("linear_qkv", inputs("linear_qkv", 2))
    assert [k.name for k in accel.status().kernels if k.op == "linear_qkv" and k.state == "off"] == [
        "linear_qkv_narrow"
    ]


@in_the_interpreter
def test_a_tile_that_does_not_fit_is_left_out(clock, monkeypatch):
    def launch(self, **tensors):
        if self.blank[self.kernel.arg_names.index("DEPTH")] == NARROW.depth:
            raise OutOfResources(2, 1, "shared memory")
        real(self, **tensors)

    real = linear.Launcher.launch
    monkeypatch.setattr(linear.Launcher, "launch", launch)
    assert serving("linear_qkv", inputs("linear_qkv", 2)) == {"linear_qkv_wide"}
    assert clock.races == [{None, WIDE}]


@in_the_interpreter
def test_short_memory_leaves_stock_and_is_not_tried_again(clock):
    clock.times = torch.OutOfMemoryError()
    for rows in (2, 3):
        assert not serving("linear_qkv", inputs("linear_qkv", rows))
    assert len(clock.races) == 1
    assert fallbacks("linear_qkv") == {("unsupported", "the cuda kernel")}


@in_the_interpreter
def test_the_race_waits_for_the_end_of_a_capture(clock, monkeypatch):
    args = inputs("linear_qkv", 2)
    with monkeypatch.context() as patch:
        patch.setattr(linear_choice, "is_capturing", lambda device: True)
        assert not serving("linear_qkv", args)
    assert not clock.races
    assert serving("linear_qkv", args)


@in_the_interpreter
@each_projection
def test_deterministic_algorithms_keep_pytorchs_matmuls(clock, name):
    from rigs.triton_interpreter import launches

    args = inputs(name, 2)
    with deterministic():
        assert not serving(name, args)
    assert not clock.races
    assert fallbacks(name) == {("unsupported", "the cuda kernel")}
    assert serving(name, args)
    launches.clear()
    with deterministic():  # now that the route is remembered
        assert_close(FUNCTIONS[name](*args), OPS[name].reference(*args), 5e-3)
    assert not launches[f"{name}_kernel"]


@in_the_interpreter
def test_a_dispatch_mode_does_not_see_the_race(clock):
    clock.times[None], counts = 1, []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            FUNCTIONS["linear_qkv"](*inputs("linear_qkv", 2))
        counts.append(counter.get_total_flops())
    assert len(clock.races) == 1
    assert counts[0] == counts[1] > 0


@in_the_interpreter
def test_the_compiler_gets_the_composition(clock):
    compiled = torch.compile(FUNCTIONS["linear_swiglu"], fullgraph=True, dynamic=True, backend="aot_eager")
    with kernel_calls("cuda") as calls:
        compare(OPS["linear_swiglu"], compiled, inputs("linear_swiglu", 2), backward=False)
    assert calls == {"swiglu": 1}
    assert not clock.races
    assert not fallbacks()


@in_the_interpreter
@pytest.mark.parametrize("rows", [2, 40])
def test_training_runs_what_it_would_without_the_kernel(clock, rows):
    from rigs.triton_interpreter import launches

    mlp, steps = tiny_model.build().model.language_model.layers[0].mlp.bfloat16(), []
    x = maker("cpu", torch.bfloat16)(rows, 128).requires_grad_()
    for skip in ((), (), "linear_swiglu"):  # the first has the first-use check
        accel.patch_all(skip=skip)
        launches.clear()
        steps.append((torch.autograd.grad(mlp(x).sum(), [x, *mlp.parameters()]), dict(launches)))
    assert steps[1][1] == steps[2][1] == {"swiglu_forward_kernel": 1, "swiglu_backward_kernel": 1}
    assert_close(steps[1][0], steps[2][0], 0)
    assert not clock.races
    assert not fallbacks()


def test_the_timer_queues_each_run_behind_a_wait_and_takes_the_least(monkeypatch):
    gpu = SimpleNamespace(now=0, log=[], waited=False)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time, gpu.waited = gpu.now, False

        def synchronize(self):
            gpu.waited = True

        def elapsed_time(self, end):
            assert gpu.waited
            return end.time - self.time

    def work(name, *durations):
        def run(*_):
            gpu.now += durations[gpu.log.count(name) % len(durations)]
            gpu.log.append(name)

        return run

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=64))
    monkeypatch.setattr(torch.cuda, "_sleep", work("wait", 500))
    monkeypatch.setattr(torch.Tensor, "sum", work("flush", 40))
    assert timing.gpu_times({"a": work("a", 9, 3, 4), "b": work("b", 5, 70)}, torch.device("cpu")) == {"a": 3, "b": 5}
    assert gpu.log == ["wait", "flush", "a", "wait", "flush", "b"] * 5


@pytest.mark.skipif(not torch.version.cuda or not torch.cuda.device_count(), reason="needs a GPU")
@each_projection
@pytest.mark.parametrize("rows", [1, 8, 32])
def test_the_race_on_a_gpu(name, rows):
    args, random_state = inputs(name, rows, 4096, 4096, device="cuda"), torch.cuda.get_rng_state()
    compare(OPS[name], FUNCTIONS[name], args, backward=False)
    assert (linear_choice.QKV if name == "linear_qkv" else linear_choice.SWIGLU).winners
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert not fallbacks()
