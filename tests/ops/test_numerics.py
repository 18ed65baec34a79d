"""Every op on every backend, driven by the op records."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._kernel import NoGain
from accel._registry._op import FLOATS, OPS, as_tuple
from helpers import (
    DIFFERENTIABLE,
    FUNCTIONS,
    assert_close,
    each_differentiable_op,
    each_op,
    fallbacks,
    first_sample,
    kernel_calls,
    kernels_for,
    on_demand,
    parts_of,
    refusals,
    require_kernels,
    served,
    slow_in_triton,
    usual_sample,
    with_own_buffers,
)

_VARLEN = ("varlen_attention", "prefix_attention")
ATTENTIONS = ("attention", *_VARLEN)
_DECODE = ("decode_attention", "shared_decode_attention")
_EVERYWHERE = {"rms_norm", "add_rms_norm", "add_layer_norm", "swiglu", "rotary_mul", "norm_rotary_qk"}
_EVERYWHERE |= {"cross_entropy", "experts", "lora_linear"}
_QWEN3_5 = {"zero_centred_rms_norm", "add_zero_centred_rms_norm", "zero_centred_norm_rotary_qk", "gated_rms_norm"}
_QWEN3_5 |= {"conv_step", "delta_rule_step"}
_ADAPTERS = {"lora_add", "lora_add_swiglu", "lora_add_qkv"}
OF_FLOATS = [name for name, op in OPS.items() if op.tensors != op.indices]
KERNELS = {
    "cpu": {*_EVERYWHERE, *_QWEN3_5, "rotary_qk", "linear", *_DECODE, "dropout_mask", *ATTENTIONS, *_ADAPTERS}
    | {"digest"},
    "cuda": {*_EVERYWHERE, *_QWEN3_5, "rotary_qk", "linear_qkv", "linear_swiglu", *_DECODE, *_VARLEN}
    | {"dropout_mask", "lora_down", "lora_down_grad", "linear_gelu", "routing_weights", "digest", *_ADAPTERS},
    "npu": {*_EVERYWHERE, "linear_swiglu", "linear_cross_entropy", "decode_attention", *ATTENTIONS},
}


def is_refused(backend, op, name, dtype, backward):
    """The samples that a kernel is meant to refuse."""
    if (op.name, name, backward) == ("add_rms_norm", "unrounded sum", True):
        return True
    adds_first = op.name in ("add_rms_norm", "add_layer_norm")
    if (backend, name) == ("npu", "fp32 weight") and adds_first and dtype != torch.float32:
        return True
    if (backend, op.name, dtype) == ("npu", "decode_attention", torch.float32):
        return True
    return (backend, dtype) == ("cuda", torch.float32) and op.name in _VARLEN


def is_left_to_stock(target, op, name, args):
    """The samples on which a kernel would gain nothing."""
    if target.backend == "cpu" and op.name in ATTENTIONS:
        return args[0].dtype != torch.bfloat16
    if (target.backend, op.name) == ("npu", "attention"):
        return name.startswith(("padded", "one token"))
    if op.name in ("lora_down", "lora_down_grad", "linear_gelu", "linear_cross_entropy"):
        return args[0].dtype == torch.float32
    return is_beyond_a_decoding_kernel(target, op, args)


def is_beyond_a_decoding_kernel(target, op, args):
    """The projections that have no backward take only the sizes and dtypes at which they win."""
    for_decoding = op.name in ("linear_qkv", "linear_swiglu") and not kernels_for(op, target.device, backward=True)
    return for_decoding and any(isinstance(reason, NoGain) for reason in refusals(op, target.device, args))


def grid():
    """By default, every sample in bf16, and the first in fp32 too. Each mix of dtypes costs a build."""
    for op in OPS.values():
        for index, name in enumerate(op.samples(torch.ones)):
            for dtype in FLOATS:
                first = index == 0 and (dtype == torch.float32 or op.name == "add_rms_norm")
                yield on_demand(
                    op, name, dtype, unless=first or dtype == torch.bfloat16, id=f"{op.name}: {name}, {dtype}"
                )


def ops_named(*names):
    return pytest.mark.parametrize("op", [OPS[name] for name in names], ids=names)


@pytest.fixture(autouse=True)
def _only_where_there_are_kernels(request, target):
    if op := request.node.callspec.params.get("op"):
        require_kernels(op, target.device)


@pytest.fixture
def on_the_kernel(target, op):
    """For tests that take gradients."""
    with served(op, target.backend, target.device, backward=True):
        yield


@pytest.fixture
def args(target, op):
    return op.needing_gradients(usual_sample(op, target.device))


@pytest.fixture
def tolerance(args):
    return 1e-5 if args[0].dtype == torch.float32 else 2e-2


def total(result):
    return sum((t.float() * t.detach().float().cos()).sum() for t in as_tuple(result))


def gradients(op, run, args):
    return torch.autograd.grad(total(run(*args)), op.leaves(args))


def test_the_backend_has_its_kernels(target):
    """The other tests skip an op that has none."""
    expected = KERNELS[target.backend] - set(_VARLEN if target.is_interpreted else ())
    assert {name for name, op in OPS.items() if kernels_for(op, target.device)} >= expected


@pytest.mark.parametrize(("op", "name", "dtype"), list(grid()))
def test_is_no_worse_than_stock_against_float64(target, op, name, dtype):
    args = op.samples(maker(target.device, dtype))[name]
    for backward in (False, True) if op.differentiable else (False,):
        if is_refused(target.backend, op, name, dtype, backward):
            with kernel_calls(target.backend) as calls:
                compare(op, FUNCTIONS[op.name], args, backward=backward)
            assert not calls[op.name]
            assert fallbacks(op.name) == {("unsupported", f"the {target.backend} kernel")}
        elif is_left_to_stock(target, op, name, args):
            with kernel_calls(target.backend) as calls:
                compare(op, FUNCTIONS[op.name], args, backward=backward)
            assert calls.keys() <= parts_of(op)
            assert not fallbacks()
        else:
            with served(op, target.backend, target.device, times=2 if op.random else 1, backward=backward):
                compare(op, FUNCTIONS[op.name], args, backward=backward)


@ops_named("rms_norm", "add_rms_norm", "swiglu", "rotary_mul", "rotary_qk", "norm_rotary_qk")
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
def test_own_kernels_round_where_stock_does(target, op, dtype):
    if target.backend == "npu":
        pytest.skip("the vendor's operators round once")
    args = usual_sample(op, target.device, dtype)
    with served(op, target.backend, target.device, times=1):
        results = as_tuple(FUNCTIONS[op.name](*args))
    for value, stock in zip(results, as_tuple(op.reference(*args)), strict=True):
        # A GPU may fuse rotary's fp16 multiplication and addition, which only makes it more exact.
        assert (value != stock).float().mean() < (0.002 if target.device == "cpu" else 0.4)


def test_an_unrounded_sum_is_still_rounded_before_the_weight(target):
    """As vLLM and transformers both do. Leaving it out would widen the gap between their log-probs."""
    if target.backend == "npu":
        pytest.skip("the vendor's operators round once")
    x, residual, weight, eps, _ = args = OPS["add_rms_norm"].samples(maker(target.device, torch.bfloat16))[
        "unrounded sum"
    ]
    wide = x.float() + residual
    expected = (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).bfloat16() * weight
    with served(OPS["add_rms_norm"], target.backend, target.device):
        assert (FUNCTIONS["add_rms_norm"](*args)[0] != expected).float().mean() < 0.002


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


def inputs_around(x, make, tables):
    """By op, its arguments given the first."""
    width = x.shape[-1]
    return {
        "rms_norm": (x, make(width), 1e-2),
        "add_rms_norm": (x, make(*x.shape), make(width), 1e-2, True),
        "add_layer_norm": (x, make(*x.shape), make(width), make(width), 1e-2),
        "zero_centred_rms_norm": (x, make(width), 1e-2),
        "add_zero_centred_rms_norm": (x, make(*x.shape), make(width), 1e-2),
        "gated_rms_norm": (x, make(*x.shape), make(width), 1e-2),
        "swiglu": (x, make(*x.shape)),
        "rotary_mul": (x, *tables),
        "rotary_qk": (x, make(*x.shape), *tables, False),
        "linear": (x, make(40, width), make(40)),
        "linear_swiglu": (x, make(40, width) / 4, make(40, width)),
        "linear_gelu": (x, make(40, width), make(40)),
        "linear_qkv": (x, make(40, width), make(8, width), make(8, width)),
    }


@each_op
@pytest.mark.parametrize("examples", [5, on_demand(25)])
def test_any_shape_and_strides(target, op, args, tolerance, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.data())
    def check(data):
        assert_right_on_drawn_layout(target, op, args, tolerance, data)

    check()


def is_an_odd_shape(target, op, shape, table):
    """The only drawn inputs that a kernel may refuse. No strides are among them."""
    if op.name in ("rotary_mul", "rotary_qk"):
        lacks_shared_axis = len(table) == 3 and 1 not in table
        has_positions_by_row = any(size > 1 for size in table[:-1])
        return lacks_shared_axis or (target.backend == "npu" and has_positions_by_row)
    return target.backend == "npu" and op.name.startswith("add_") and len(shape) == 1


def assert_right_on_drawn_layout(target, op, args, tolerance, data):
    make = maker(target.device, args[0].dtype)
    shape = [*data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(st.sampled_from([6, 34, 72]))]
    table = [n if data.draw(st.booleans()) else 1 for n in shape[data.draw(st.integers(0, len(shape) - 1)) : -1]]
    tables = make(*table, shape[-1]).cos(), make(*table, shape[-1]).sin()
    args = inputs_around(make(*shape), make, tables).get(op.name, op.needing_gradients(args, False))
    args = tuple(
        data.draw(layouts(a.dim()))(a) if isinstance(a, torch.Tensor) and name not in op.writes else a
        for name, a in zip(op.parameters, args, strict=True)
    )
    forward, stock = (with_own_buffers(op, run) for run in (FUNCTIONS[op.name], op.reference))
    grad_outputs = [data.draw(layouts(t.dim()))(make(*t.shape)) for t in stock(*args)]

    def both_ways(run):
        inputs = op.needing_gradients(args)
        result = as_tuple(run(*inputs))
        return *result, *torch.autograd.grad(result, op.leaves(inputs), grad_outputs)

    with kernel_calls(target.backend) as calls:
        if op.differentiable:
            assert_close(both_ways(forward), both_ways(stock), tolerance)
        if not (op.differentiable and kernels_for(op, target.device, backward=True)):
            assert_close(forward(*args), stock(*args), tolerance)
    refused = ("unsupported", f"the {target.backend} kernel") in fallbacks()
    is_excused = refused and is_an_odd_shape(target, op, shape, table)
    assert calls or is_excused or is_beyond_a_decoding_kernel(target, op, args)


@each_differentiable_op
@pytest.mark.usefixtures("on_the_kernel")
def test_gradient_of_a_sum(op, args, tolerance):
    """Its incoming gradient has strides of zero."""
    ours, stock = (
        torch.autograd.grad(sum(t.sum() for t in as_tuple(run(*args))), op.leaves(args))
        for run in (FUNCTIONS[op.name], op.reference)
    )
    assert_close(ours, stock, tolerance)


@ops_named(*(name for name, op in DIFFERENTIABLE.items() if len(op.outputs) == 2))
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.usefixtures("on_the_kernel")
def test_one_result_goes_unused(op, args, tolerance, used):
    ours, stock = (
        torch.autograd.grad(total(run(*args)[used]), op.leaves(args), allow_unused=True)
        for run in (FUNCTIONS[op.name], op.reference)
    )
    for value, expected in zip(ours, stock, strict=True):
        if expected is None:
            assert value is None or not value.any()
        else:
            assert_close(value, expected, tolerance)


@ops_named(*(name for name, op in OPS.items() if not op.indices))
def test_empty_tensors(op, args):
    by_row = [isinstance(a, torch.Tensor) and a.dim() > 1 and len(a) == len(args[0]) for a in args]
    args = op.needing_gradients([a[:0] if cut else a for a, cut in zip(args, by_row, strict=True)])
    assert_close(FUNCTIONS[op.name](*args), op.reference(*args))
    if op.differentiable:
        assert_close(gradients(op, FUNCTIONS[op.name], args), gradients(op, op.reference, args))
    assert fallbacks(op.name) == {("no gain", "a tensor")}


@pytest.mark.parametrize("name", OPS)
def test_mismatched_shapes_raise_before_any_kernel(target, name):
    with kernel_calls(target.backend) as calls:
        for args in OPS[name].bad_inputs(maker(target.device, torch.float32)).values():
            with pytest.raises(ValueError, match=r"is \[.*is \[|must be|needs"):
                FUNCTIONS[name](*args)
    assert not calls


@ops_named("rms_norm", "add_rms_norm", "swiglu", "rotary_mul", "rotary_qk", "norm_rotary_qk")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("on_the_kernel")
def test_autocast_changes_nothing_that_it_does_not_change_in_stock(target, op, dtype):
    args = op.needing_gradients(usual_sample(op, target.device, dtype))
    with torch.autocast(torch.device(target.device).type, torch.bfloat16):
        assert_close(FUNCTIONS[op.name](*args), op.reference(*args), 1e-5 if dtype == torch.float32 else 1e-2)


@ops_named("linear", "linear_swiglu", *ATTENTIONS)
@pytest.mark.usefixtures("on_the_kernel")
def test_autocast_narrows_products_as_in_stock(target, op):
    run = getattr(getattr(accel.ops, f"_{op.name}" if op.name in ATTENTIONS else "_linear"), op.name)
    args = op.needing_gradients(first_sample(op, maker(target.device, torch.float32)))
    with torch.autocast(torch.device(target.device).type, torch.bfloat16):
        results = run(*args), op.reference(*args)
    assert results[0].dtype == torch.bfloat16
    assert_close(*((t, *torch.autograd.grad(total(t), op.leaves(args))) for t in results), 2e-2)


@pytest.mark.parametrize(
    ("op", "frozen"),
    [
        pytest.param(op, i, id=f"{op.name}: {name}")
        for op in OPS.values()
        for i, name in enumerate(op.parameters)
        if name in op.differentiable and len(op.differentiable) > 1
    ],
)
@pytest.mark.usefixtures("on_the_kernel")
def test_frozen_argument(op, args, tolerance, frozen):
    def run(function):
        inputs = [a.detach() if i == frozen and a is not None else a for i, a in enumerate(op.needing_gradients(args))]
        result = as_tuple(function(*inputs))
        total(result).backward()
        return [t.requires_grad for t in result], [a.grad for a in op.leaves(inputs)]

    (ours_tracked, ours), (stock_tracked, stock) = run(FUNCTIONS[op.name]), run(op.reference)
    assert ours_tracked == stock_tracked
    assert_close(ours, stock, tolerance)


@each_differentiable_op
@pytest.mark.usefixtures("on_the_kernel")
def test_second_backward_gives_the_same(op, args, tolerance):
    loss = total(FUNCTIONS[op.name](*args))
    for _ in range(2):
        ours = torch.autograd.grad(loss, op.leaves(args), retain_graph=True)
        assert_close(ours, gradients(op, op.reference, args), tolerance)


@each_differentiable_op
@pytest.mark.usefixtures("on_the_kernel")
def test_second_derivative(op, args, tolerance):
    def second(run):
        loss, leaves = sum(t.pow(3).sum() for t in as_tuple(run(*args))), op.leaves(args)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(t.pow(2).sum() for t in first), leaves)

    assert_close(second(FUNCTIONS[op.name]), second(op.reference), max(1e-4, tolerance))


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE.values() if len(op.outputs) > 1], ids=lambda op: op.name)
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.usefixtures("on_the_kernel")
def test_an_unused_result_leaves_the_gradients_behind_it_none(op, args, tolerance, used):
    def of_one_result(run):
        return torch.autograd.grad(run(*args)[used].square().sum(), op.leaves(args), allow_unused=True)

    assert_close(of_one_result(FUNCTIONS[op.name]), of_one_result(op.reference), max(1e-4, tolerance))


@each_differentiable_op
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("on_the_kernel")
@slow_in_triton
def test_checkpointing(op, args, tolerance, reentrant):
    total(checkpoint(FUNCTIONS[op.name], *args, use_reentrant=reentrant)).backward()
    assert_close([a.grad for a in op.leaves(args)], gradients(op, op.reference, args), tolerance)


@each_differentiable_op
@pytest.mark.usefixtures("on_the_kernel")
def test_result_can_be_changed_in_place(op, args, tolerance):
    """Unless the backward needs it: stock's does the sum before a norm, and fused attention's its result."""
    free = 0 if op.name in ATTENTIONS else len(op.outputs) - bool(op.sum_of)

    def doubled(run):
        return lambda *args: [t.mul_(2) if i < free else t for i, t in enumerate(as_tuple(run(*args)))]

    assert_close(*(gradients(op, doubled(run), args) for run in (FUNCTIONS[op.name], op.reference)), tolerance)


@ops_named(*OF_FLOATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, on_demand(torch.float16)], ids=str)
def test_nan_and_infinity_spread_as_in_stock(target, op, dtype):
    """Loss scaling relies on seeing them."""
    args = list(usual_sample(op, target.device, dtype))
    poisoned = args[0].cpu().contiguous()
    # Stock's attention makes zeros of a row of infinite scores, on some devices.
    second = torch.nan if "attention" in op.name else torch.inf
    poisoned.view(-1)[[3, -3]] = torch.tensor([torch.nan, second], dtype=poisoned.dtype)
    args[0] = poisoned.to(target.device)
    with served(op, target.backend, target.device):
        results = as_tuple(FUNCTIONS[op.name](*args))
    for value, stock in zip(results, as_tuple(op.reference(*args)), strict=True):
        assert torch.equal(value.cpu().isnan(), stock.cpu().isnan())
        assert torch.equal(value.cpu().isinf(), stock.cpu().isinf())


@ops_named(*(name for name in OF_FLOATS if name not in DIFFERENTIABLE and not OPS[name].random))
def test_an_op_for_inference_gets_gradients_from_the_reference(target, op, args):
    args[0].requires_grad_()
    with kernel_calls(target.backend) as calls:
        ours, stock = (
            torch.autograd.grad(total(with_own_buffers(op, run)(*args)[0]), args[0])
            for run in (FUNCTIONS[op.name], op.reference)
        )
    assert_close(ours, stock)
    assert not calls
    assert fallbacks(op.name) == {("unsupported", next(iter(op.parameters)))}


def test_norm_without_eps(target):
    make = maker(target.device, torch.float32)
    with kernel_calls(target.backend) as calls:
        compare(OPS["rms_norm"], FUNCTIONS["rms_norm"], (make(5, 128), make(128), 0), backward=True)
    assert calls == {"rms_norm": 1}


@ops_named("rotary_qk")
@pytest.mark.usefixtures("on_the_kernel")
def test_rotary_keeps_the_order_of_the_axes_in_memory(op, args):
    assert [t.stride() for t in FUNCTIONS[op.name](*args)] == [t.stride() for t in args[:2]]


def test_rotary_tables_get_gradients_from_the_reference(target):
    op = OPS["rotary_mul"]
    args = [t.requires_grad_() for t in usual_sample(op, target.device)]
    ours, stock = (torch.autograd.grad(total(run(*args)), args) for run in (FUNCTIONS[op.name], op.reference))
    assert_close(ours, stock)
    assert fallbacks(op.name) == {("unsupported", "cos")}


def test_rotary_tables_larger_than_x_broadcast_as_in_stock(target):
    make = maker(target.device, torch.float32)
    args = make(1, 4, 1, 64), make(2, 1, 5, 64), make(2, 1, 5, 64)
    with kernel_calls(target.backend) as calls:
        assert_close(FUNCTIONS["rotary_mul"](*args), OPS["rotary_mul"].reference(*args))
    assert not calls
    assert fallbacks() == {("unsupported", f"the {target.backend} kernel")}


@ops_named(
    "rms_norm", "add_rms_norm", "add_layer_norm", "swiglu", "rotary_mul", "rotary_qk", "norm_rotary_qk", "linear"
)
def test_offsets_beyond_32_bits(target, op):
    if target.backend == "npu":
        pytest.skip("the offsets are the vendor's")
    make = maker(target.device, torch.bfloat16)
    # 4 GiB of address space, of which the host touches three pages.
    room = torch.empty(2**31 + 256, dtype=torch.bfloat16, device=target.device)
    x = room.as_strided((3, 256), (2**30, 1)).copy_(make(3, 256))
    heads, tables = x.unflatten(1, (2, 128)), (make(3, 256).cos(), make(3, 256).sin())
    args = inputs_around(x, make, tables) | {
        "norm_rotary_qk": (heads, heads, make(128), make(128), *(t[:, :128] for t in tables), 1e-6)
    }
    with served(op, target.backend, target.device, times=1):
        compare(op, FUNCTIONS[op.name], args[op.name], backward=True)
