import gc
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import silu

import accel
from accel import Backend, Kernel
from accel._dispatch import _conditions, _select
from accel._dispatch._accuracy import maker
from accel._registry._op import OPS
from accel.ops import swiglu
from helpers import FUNCTIONS, assert_close, each_op, fallbacks, first_sample, kernel_calls, with_own_buffers


def stock(gate, up):
    return silu(gate) * up


@pytest.fixture
def x():
    return maker("cpu", torch.float32)(4, 64)


def test_the_ops_by_hand():
    row = torch.tensor([3.0, 4.0, 0.0, 0.0])
    assert accel.ops.rms_norm(row, torch.tensor([1.0, 2, 3, 4]), 0.0).tolist() == pytest.approx([1.2, 3.2, 0, 0])
    assert swiglu(row[1:3], row[:2]).tolist() == pytest.approx([3 * 4 / (1 + 0.0183156389), 0])
    quarter_turn = torch.zeros(4), torch.ones(4)
    assert accel.ops.rotary_mul(torch.tensor([1.0, 2, 3, 4]), *quarter_turn).tolist() == [-3, -4, 1, 2]


def test_what_one_kernel_refuses_goes_to_the_next(add_plugin, x):
    narrow = Kernel("swiglu", stock, refuses=lambda gate, up: "too wide" if gate.shape[-1] > 32 else None)
    add_plugin(Backend("narrow", "cpu", lambda: [narrow]))
    with kernel_calls("narrow") as first, kernel_calls("cpu") as second:
        swiglu(x[:, :32], x[:, :32])
        swiglu(x, x)
        swiglu(x[:, :32].requires_grad_(), x[:, :32])
    assert (first, second) == ({"swiglu": 1}, {"swiglu": 2})
    assert fallbacks() == {("unsupported", "the narrow kernel")}
    assert ["too wide" in each.reason for each in accel.status().fallbacks] == [True, False]


def test_grad_mode_is_part_of_the_choice(x):
    x.requires_grad_()
    for enabled in (False, True, False):
        with torch.set_grad_enabled(enabled):
            assert swiglu(x, x).requires_grad == enabled


def test_eps_is_not_remembered(x):
    for eps in (1e-6, 1.0, 2):
        assert_close(accel.ops.rms_norm(x, x[0], eps), OPS["rms_norm"].reference(x, x[0], eps))


def test_a_device_with_no_backend_gets_the_reference(x):
    assert swiglu(x.to("meta"), x.to("meta")).shape == x.shape
    assert fallbacks() == {("absent", "no backend")}


def test_mixed_devices_fail_as_in_stock(x):
    with pytest.raises(RuntimeError, match="device"):
        swiglu(x, x.to("meta"))


@each_op
def test_float64_is_exact(op):
    args = op.needing_gradients(first_sample(op, maker("cpu", torch.float64)))
    if op.differentiable:
        assert torch.autograd.gradcheck(FUNCTIONS[op.name], args, fast_mode=True, atol=1e-7, rtol=1e-6)
    else:
        assert_close(*(with_own_buffers(op, run)(*args) for run in (FUNCTIONS[op.name], op.reference)), 1e-12)
    assert fallbacks(op.name) == (set() if op.tensors == op.indices else {("dtype", "the input")})


def test_wrong_types_are_named(x):
    with pytest.raises(TypeError, match="swiglu: up must be a Tensor, not list"):
        swiglu(x, [1.0])
    with pytest.raises(TypeError, match="rms_norm: eps must be a float, not NoneType"):
        accel.ops.rms_norm(x, x[0], None)


def test_tensor_subclasses_get_the_reference(x):
    class Tagged(torch.Tensor):
        pass

    result = swiglu(x, x.as_subclass(Tagged))
    assert type(result) is Tagged
    assert fallbacks() == {("unsupported", "a Tagged")}


@pytest.mark.parametrize("length", [1, 8])
def test_a_pending_negation_is_honoured(x, length):
    z = torch.complex(x[0, :length], x[1, :length])
    for gate in (z.imag, z.conj().imag):
        assert_close(swiglu(gate, z.real), stock(gate, z.real))


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x), x)).tangent


def batched_gradients(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x, x), x, torch.stack([x, -x]).detach(), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "use",
    [
        dual,
        batched_gradients,
        lambda f, x: torch.vmap(f)(x, x),
        lambda f, x: torch.func.grad(lambda gate: f(gate, x).sum())(x),
        lambda f, x: make_fx(f)(x, x + 1)(-x, x),
        pytest.param(
            lambda f, x: torch.jit.trace(f, (x, x + 1))(-x, x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has no TorchScript"),
        ),
    ],
    ids=["forward mode", "batched gradients", "vmap", "func.grad", "make_fx", "jit.trace"],
)
def test_transforms_and_tracers_get_the_reference(x, use):
    swiglu(x, x)  # a remembered choice must not get in the way
    assert_close(use(swiglu, x), use(stock, x))
    assert fallbacks("swiglu")


def test_second_derivative_when_one_argument_is_the_other(x):
    x.requires_grad_()

    def second(function):
        (first,) = torch.autograd.grad(function(x, x).sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.sum(), x)

    assert_close(second(swiglu), second(stock))


def test_a_gradient_of_zeros_that_has_no_memory(x):
    x.requires_grad_()
    assert not torch.autograd.grad(swiglu(x, x).sgn().sum(), x)[0].any()
    assert fallbacks() == {("unsupported", "a tensor in the backward")}


def test_saved_tensors_that_come_back_in_another_dtype(x):
    x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda t: t):
        result = swiglu(x, x)
    assert_close(torch.autograd.grad(result, x, x), torch.autograd.grad(stock(x, x), x, x), 1e-2)
    assert fallbacks() == {("unsupported", "a saved tensor")}


def test_changing_a_saved_input_is_noticed(x):
    gate = x.clone().requires_grad_()
    result = swiglu(gate, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_rotary_does_not_keep_its_input_for_the_backward(x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        accel.ops.rotary_mul(x.requires_grad_(), x[0].detach(), x[1].detach())
    assert saved == [(64,), (64,)]


@each_op
def test_remembered_choices_hold_no_tensor(op):
    args = op.needing_gradients(first_sample(op, maker("cpu", torch.float32)))
    references = [weakref.ref(a) for a in args if isinstance(a, torch.Tensor)]
    with torch.no_grad():
        FUNCTIONS[op.name](*args)
    if op.differentiable:
        FUNCTIONS[op.name](*args)[0].sum().backward()
    del args
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_remembered_choices_are_bounded(monkeypatch):
    monkeypatch.setattr(_conditions, "_MOST_REMEMBERED", 5)
    for rows in range(1, 20):
        swiglu(*torch.ones(2, rows, 8))
    assert 0 < len(_select.routes) <= 5


def test_status_prints_and_pickles(x):
    swiglu(x, x)
    status = accel.status()
    assert pickle.loads(pickle.dumps(status)) == status
    assert ["swiglu", "on", "cpu", "by", "cpu", "active"] in [
        line.split()[:6] for line in status.details().splitlines()
    ]


@pytest.mark.parametrize(("refused", "served"), [(0, 1), (0.0, 1e-6)])
def test_a_guard_may_depend_on_a_number(add_plugin, x, refused, served):
    kernel = Kernel("rms_norm", OPS["rms_norm"].reference, refuses=lambda x, weight, eps: None if eps else "eps is 0")
    add_plugin(Backend("mine", "cpu", lambda: [kernel]))
    with kernel_calls("mine") as calls:
        for eps in (served, refused, served):
            accel.ops.rms_norm(x.detach(), x[0].detach(), eps)
    assert calls == {"rms_norm": 2}
