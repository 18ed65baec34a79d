"""Every op on every backend, driven by the op records."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from accel._accuracy import compare, maker
from accel._op import FLOATS, OPS, as_tuple
from helpers import (
    FUNCTIONS,
    assert_close,
    fallback_reasons,
    first_sample,
    kernel_calls,
    needing_gradients,
    one_call,
)

each_op = pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
SAMPLES = [pytest.param(op, name, id=f"{op.name}: {name}") for op in OPS.values() for name in op.samples(torch.ones)]


@pytest.fixture
def on_the_kernel(target):
    with kernel_calls(target.backend) as calls:
        yield
    assert calls, fallback_reasons()


def sample(op, target, dtype=torch.float32):
    return first_sample(op, maker(target.device, dtype))


def total(result):
    return sum((t.float() * t.detach().float().cos()).sum() for t in as_tuple(result))


def gradients(op, run, args):
    return torch.autograd.grad(total(run(*args)), args[: op.differentiable])


@each_dtype
@pytest.mark.parametrize(("op", "name"), SAMPLES)
def test_is_no_worse_than_stock_against_float64(target, op, name, dtype):
    args = op.samples(maker(target.device, dtype))[name]
    for backward in (False, True):
        with kernel_calls(target.backend) as calls:
            compare(op, FUNCTIONS[op.name], args, backward=backward)
        assert calls == one_call(op.name, target), fallback_reasons()


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_own_kernels_round_where_stock_does(target, op, dtype):
    if target.backend == "npu":
        pytest.skip("the vendor's operators round once")
    args = sample(op, target, dtype)
    with kernel_calls(target.backend) as calls:
        results = as_tuple(FUNCTIONS[op.name](*args))
    assert calls == {op.name: 1}
    for value, stock in zip(results, as_tuple(op.reference(*args)), strict=True):
        # A card may fuse rotary's fp16 multiplication and addition, which only makes it more exact.
        assert (value != stock).float().mean() < (0.002 if target.device == "cpu" else 0.4)


@st.composite
def layouts(draw, rank):
    """A function that gives the same values in other strides."""
    order = draw(st.permutations(range(rank)))
    gaps = draw(st.lists(st.sampled_from([(0, 1), (0, 1), (1, 1), (0, 2), (3, 2)]), min_size=rank, max_size=rank))

    def lay_out(tensor):
        room = [start + step * n for (start, step), n in zip(gaps, tensor.shape, strict=True)]
        block = tensor.new_zeros([room[axis] for axis in order]).movedim(tuple(range(rank)), tuple(order))
        return block[tuple(slice(start, None, step) for start, step in gaps)].copy_(tensor)

    return lay_out


@each_op
@given(data=st.data())
def test_any_shape_and_strides(target, op, data):
    make = maker(target.device, torch.float32)
    shape = [*data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(st.sampled_from([6, 34, 72]))]
    table = [n if data.draw(st.booleans()) else 1 for n in shape[data.draw(st.integers(0, len(shape) - 1)) : -1]]
    tables = make(*table, shape[-1]).cos(), make(*table, shape[-1]).sin()
    args = {
        "rms_norm": (make(*shape), make(shape[-1]), 1e-2),
        "swiglu": (make(*shape), make(*shape)),
        "rotary_mul": (make(*shape), *tables),
        "rotary_qk": (make(*shape), make(*shape), *tables, False),
    }[op.name]
    args = tuple(data.draw(layouts(a.dim()))(a) if isinstance(a, torch.Tensor) else a for a in args)
    upstream = [data.draw(layouts(len(shape)))(make(*shape)) for _ in range(op.outputs)]

    def both_ways(run):
        inputs = needing_gradients(op, args)
        result = as_tuple(run(*inputs))
        return *result, *torch.autograd.grad(result, inputs[: op.differentiable], upstream)

    with kernel_calls(target.backend) as calls:
        assert_close(both_ways(FUNCTIONS[op.name]), both_ways(op.reference))
    assert calls or "no axis of heads" in fallback_reasons()


@each_op
@pytest.mark.usefixtures("on_the_kernel")
def test_gradient_of_a_sum(target, op):
    """Its incoming gradient has strides of zero."""
    args = needing_gradients(op, sample(op, target))
    ours, stock = (
        torch.autograd.grad(sum(t.sum() for t in as_tuple(run(*args))), args[: op.differentiable])
        for run in (FUNCTIONS[op.name], op.reference)
    )
    assert_close(ours, stock)


@each_op
def test_empty_tensors(target, op):
    args = sample(op, target)
    args = needing_gradients(op, [a[:0] if isinstance(a, torch.Tensor) and a.dim() > 1 else a for a in args])
    assert_close(FUNCTIONS[op.name](*args), op.reference(*args))
    assert_close(gradients(op, FUNCTIONS[op.name], args), gradients(op, op.reference, args))
    assert "empty" in fallback_reasons(op.name)


@each_op
def test_mismatched_shapes_raise_before_any_kernel(target, op):
    with kernel_calls(target.backend) as calls:
        for args in op.bad_inputs(maker(target.device, torch.float32)).values():
            with pytest.raises(ValueError, match=r"is \[.*is \["):
                FUNCTIONS[op.name](*args)
    assert not calls


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing_that_it_does_not_change_in_stock(target, op, dtype):
    args = needing_gradients(op, sample(op, target, dtype))
    with (
        torch.autocast(torch.device(target.device).type, torch.bfloat16),
        kernel_calls(target.backend) as calls,
    ):
        assert_close(FUNCTIONS[op.name](*args), op.reference(*args), 1e-5 if dtype == torch.float32 else 1e-2)
    assert calls == one_call(op.name, target)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rotary_qk"])
def test_frozen_argument(target, name, frozen):
    op = OPS[name]

    def run(function):
        args = needing_gradients(op, sample(op, target))
        args[frozen].requires_grad_(False)
        result = as_tuple(function(*args))
        total(result).backward()
        return [t.requires_grad for t in result], [a.grad for a in args[:2]]

    with kernel_calls(target.backend) as calls:
        (ours_tracked, ours), (stock_tracked, stock) = run(FUNCTIONS[name]), run(op.reference)
    assert ours_tracked == stock_tracked
    assert_close(ours, stock)
    assert calls == one_call(name, target)


@each_op
@pytest.mark.usefixtures("on_the_kernel")
def test_second_backward_gives_the_same(target, op):
    args = needing_gradients(op, sample(op, target))
    loss = total(FUNCTIONS[op.name](*args))
    for _ in range(2):
        ours = torch.autograd.grad(loss, args[: op.differentiable], retain_graph=True)
        assert_close(ours, gradients(op, op.reference, args))


@each_op
@pytest.mark.usefixtures("on_the_kernel")
def test_second_derivative_is_right_or_raises(target, op):
    args = needing_gradients(op, sample(op, target))
    leaves = args[: op.differentiable]

    def second(run):
        first = torch.autograd.grad(sum(t.pow(3).sum() for t in as_tuple(run(*args))), leaves, create_graph=True)
        return torch.autograd.grad(sum(t.pow(2).sum() for t in first), leaves)

    if target.backend == "npu":
        with pytest.raises(RuntimeError, match="no second derivative"):
            second(FUNCTIONS[op.name])
    else:
        assert_close(second(FUNCTIONS[op.name]), second(op.reference), 1e-4)


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("on_the_kernel")
def test_checkpointing(target, op, reentrant):
    args = needing_gradients(op, sample(op, target))
    total(checkpoint(FUNCTIONS[op.name], *args, use_reentrant=reentrant)).backward()
    assert_close([a.grad for a in args[: op.differentiable]], gradients(op, op.reference, args))


@each_op
@pytest.mark.usefixtures("on_the_kernel")
def test_result_can_be_changed_in_place(target, op):
    args = needing_gradients(op, sample(op, target))
    ours, stock = (
        gradients(op, lambda *a, run=run: [t.mul_(2) for t in as_tuple(run(*a))], args)
        for run in (FUNCTIONS[op.name], op.reference)
    )
    assert_close(ours, stock)


@each_op
@each_dtype
@pytest.mark.usefixtures("on_the_kernel")
def test_nan_and_infinity_spread_as_in_stock(target, op, dtype):
    """Loss scaling relies on seeing them."""
    args = list(sample(op, target, dtype))
    poisoned = args[0].cpu().contiguous()
    poisoned.view(-1)[[3, -3]] = torch.tensor([torch.nan, torch.inf], dtype=dtype)
    args[0] = poisoned.to(target.device)
    for value, stock in zip(as_tuple(FUNCTIONS[op.name](*args)), as_tuple(op.reference(*args)), strict=True):
        assert torch.equal(value.cpu().isnan(), stock.cpu().isnan())
        assert torch.equal(value.cpu().isinf(), stock.cpu().isinf())


def test_norm_without_eps(target):
    make = maker(target.device, torch.float32)
    with kernel_calls(target.backend) as calls:
        compare(OPS["rms_norm"], FUNCTIONS["rms_norm"], (make(5, 128), make(128), 0), backward=True)
    assert calls == {"rms_norm": 1}


@pytest.mark.usefixtures("on_the_kernel")
def test_rotary_keeps_the_order_of_the_axes_in_memory(target):
    args = sample(OPS["rotary_qk"], target)
    assert [t.stride() for t in FUNCTIONS["rotary_qk"](*args)] == [t.stride() for t in args[:2]]


def test_rotary_tables_get_gradients_from_the_reference(target):
    op = OPS["rotary_mul"]
    args = [t.requires_grad_() for t in sample(op, target)]
    ours, stock = (torch.autograd.grad(total(run(*args)), args) for run in (FUNCTIONS[op.name], op.reference))
    assert_close(ours, stock)
    assert "cos needs a gradient" in fallback_reasons(op.name)


def test_rotary_tables_larger_than_x_broadcast_as_in_stock(target):
    make = maker(target.device, torch.float32)
    args = make(1, 4, 1, 64), make(2, 1, 5, 64), make(2, 1, 5, 64)
    assert_close(FUNCTIONS["rotary_mul"](*args), OPS["rotary_mul"].reference(*args))
    assert "larger than what they rotate" in fallback_reasons()


@each_op
def test_offsets_beyond_32_bits(target, op):
    if target.backend == "npu":
        pytest.skip("the offsets are the vendor's")
    make = maker(target.device, torch.bfloat16)
    # 4 GiB of address space, of which the host touches three pages.
    far_apart = torch.empty(2**31 + 128, dtype=torch.bfloat16, device=target.device).as_strided((3, 128), (2**30, 1))
    x, tables = far_apart.copy_(make(3, 128)), (make(3, 128), make(3, 128))
    args = {
        "rms_norm": (x, make(128), 1e-6),
        "swiglu": (x, x),
        "rotary_mul": (x, *tables),
        "rotary_qk": (x, x, *tables, False),
    }[op.name]
    with kernel_calls(target.backend) as calls:
        compare(op, FUNCTIONS[op.name], args, backward=True)
    assert calls == {op.name: 1}
