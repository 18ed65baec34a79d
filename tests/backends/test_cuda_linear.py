"""The projections of a few rows, and the rule that chooses their tile."""

import pytest
import torch

pytest.importorskip("triton")

import accel
from accel._dispatch import _select
from accel._dispatch._accuracy import compare, maker
from accel._models import tiny_model
from accel._registry._op import OPS, as_tuple
from accel.backends.cuda import linear, linear_choice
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
def small_gpu(monkeypatch):
    """CPU tensors are treated as those of a GPU with one SM, on which no tile has been checked."""
    monkeypatch.setattr(linear_choice, "_has_gpu", lambda x: True)
    monkeypatch.setattr(linear_choice, "_SMALL", 32)  # since the interpreter is slow

    def forget():
        for key in [key for key in _select.candidates if key[0].startswith("linear_")]:
            del _select.candidates[key]
        _select.switch_off(None)

    forget()
    yield
    forget()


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
    ("name", "rows", "size", "tile"),
    [
        ("linear_qkv", 1, 40, "one_row"),
        ("linear_swiglu", 1, 20, "narrow"),
        ("linear_qkv", 16, 70, "narrow"),
        ("linear_qkv", 17, 40, "narrow"),
        ("linear_swiglu", 32, 70, "wide"),
        ("linear_swiglu", 33, 70, None),
    ],
    ids=["one row", "small weights", "several rows", "too few wide programs", "many rows", "too many rows"],
)
@pytest.mark.usefixtures("small_gpu")
def test_the_shapes_choose_the_tile_that_is_checked_and_serves(name, rows, size, tile):
    expected = {f"{name}_{tile}"} if tile else set()
    assert serving(name, inputs(name, rows, size)) == expected
    assert {k.name for k in accel.status().kernels if k.op == name and k.state == "active"} == expected
    assert not fallbacks()


@in_the_interpreter
@pytest.mark.usefixtures("small_gpu")
def test_below_ampere_only_the_tile_without_tensor_cores_runs(monkeypatch):
    monkeypatch.setattr("accel.backends.cuda.launch.capability", lambda device: (7, 5))
    for size in (20, 40):
        assert serving("linear_qkv", inputs("linear_qkv", 1, size)) == {"linear_qkv_one_row"}
        assert not serving("linear_qkv", inputs("linear_qkv", 2, size))


@in_the_interpreter
@pytest.mark.usefixtures("small_gpu")
def test_a_tile_that_is_wrong_is_switched_off(monkeypatch):
    monkeypatch.setattr(linear.Launcher, "launch", lambda self, q, k, v, **_: [t.zero_() for t in (q, k, v)])
    assert not serving("linear_qkv", inputs("linear_qkv", 2))
    assert [k.name for k in accel.status().kernels if k.op == "linear_qkv" and k.state == "off"] == [
        "linear_qkv_narrow"
    ]


@in_the_interpreter
@each_projection
def test_deterministic_algorithms_keep_the_kernel(name):
    torch.use_deterministic_algorithms(True)
    try:
        assert serving(name, inputs(name, 2)) == {f"{name}_narrow"}
    finally:
        torch.use_deterministic_algorithms(False)


@in_the_interpreter
def test_the_compiler_gets_the_composition():
    compiled = torch.compile(FUNCTIONS["linear_swiglu"], fullgraph=True, dynamic=True, backend="aot_eager")
    with kernel_calls("cuda") as calls:
        compare(OPS["linear_swiglu"], compiled, inputs("linear_swiglu", 2), backward=False)
    assert calls == {"swiglu": 1}
    assert not fallbacks()


@in_the_interpreter
@pytest.mark.parametrize("rows", [2, 40])
def test_training_runs_what_it_would_without_the_kernel(rows):
    from rigs.triton_interpreter import launches

    mlp, steps = tiny_model.build().model.language_model.layers[0].mlp.bfloat16(), []
    x = maker("cpu", torch.bfloat16)(rows, 128).requires_grad_()
    for skip in ((), (), "linear_swiglu"):  # the first has the first-use check
        accel.patch_all(skip=skip)
        launches.clear()
        steps.append((torch.autograd.grad(mlp(x).sum(), [x, *mlp.parameters()]), dict(launches)))
    assert steps[1][1] == steps[2][1] == {"swiglu_forward_kernel": 1, "swiglu_backward_kernel": 1}
    assert_close(steps[1][0], steps[2][0], 0)
    assert not fallbacks()


@pytest.mark.rig("cuda")
@each_projection
@pytest.mark.parametrize("rows", [on_demand(1), 8, on_demand(32)])
def test_no_clock_chooses_on_a_gpu(ampere, monkeypatch, name, rows):
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: pytest.fail("something was timed"))
    tile = "one_row" if rows == 1 else "narrow"
    assert serving(name, inputs(name, rows, 520, 64, device="cuda")) == {f"{name}_{tile}"}
    assert not fallbacks()
