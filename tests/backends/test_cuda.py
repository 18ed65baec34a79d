import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import OPS, as_tuple
from accel.ops._varlen_attention import varlen_attention
from helpers import (
    FUNCTIONS,
    assert_close,
    each_op,
    fallback_reasons,
    kernel_calls,
    kernels_for,
    require_kernels,
    usual_sample,
)

on_a_gpu = pytest.mark.skipif(not torch.version.cuda or not torch.cuda.device_count(), reason="needs a GPU")


@pytest.mark.rig("triton")
@each_op
def test_one_launch_each_way(op):
    from rigs.triton_interpreter import launches

    if all(kernel.composite for kernel in kernels_for(op, "cpu")):
        pytest.skip("there is no Triton kernel for this op")
    if op.random:
        pytest.skip("its Triton kernel needs a GPU's generator")
    backward = bool(kernels_for(op, "cpu", backward=True))
    args = op.needing_gradients(usual_sample(op, dtype=torch.bfloat16), backward)
    FUNCTIONS[op.name](*args)  # the first-use check launches too
    launches.clear()
    result = as_tuple(FUNCTIONS[op.name](*args))
    assert launches.total() == (2 if op.name == "decode_attention" else 1)  # which splits, then joins
    if backward:
        torch.autograd.backward(result, [torch.ones_like(t) for t in result])
        assert launches.total() == 2


@pytest.mark.rig("triton")
def test_rows_too_wide_for_registers_fall_back():
    make = maker("cpu", torch.float32)
    for name, args in {
        "rms_norm": (make(2, 8200), make(8200), 1e-6),
        "rotary_mul": (make(2, 2050),) * 3,
    }.items():
        compare(OPS[name], FUNCTIONS[name], args, backward=True)
        assert "wider than" in fallback_reasons(name)


@pytest.mark.rig("triton")
def test_norm_backward_walks_many_tiles():
    make = maker("cpu", torch.float32)
    with kernel_calls("cuda") as calls:
        compare(OPS["rms_norm"], accel.ops.rms_norm, (make(301, 128), make(128), 1e-6), backward=True)
    assert calls == {"rms_norm": 1}


def packed_text():
    return OPS["varlen_attention"].samples(maker("cpu", torch.bfloat16))["packed text"]


def flash_calls(args):
    """Requires stock's results and gradients of the op, and counts its calls of PyTorch's FlashAttention."""
    from rigs.flash_attention import calls

    for _ in range(2):  # the first-use check calls it too
        calls.clear()
        compare(OPS["varlen_attention"], FUNCTIONS["varlen_attention"], args, backward=True)
    return calls["forward"], calls["backward"]


@pytest.mark.rig("triton")
@pytest.mark.parametrize(
    "change",
    [
        lambda q, offsets: (q, offsets),
        lambda q, offsets: (q, offsets.long()),
        lambda q, offsets: (q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q), offsets),
        lambda q, offsets: (q[:1].expand_as(q), offsets),
    ],
    ids=["plain", "int64 offsets", "misaligned", "expanded"],
)
def test_all_sequences_go_to_flash_attention_at_once(change):
    q, k, v, offsets, *rest = packed_text()
    q, offsets = change(q, offsets)
    assert flash_calls((q, k, v, offsets, *rest)) == (1, 1)


@pytest.mark.rig("triton")
@pytest.mark.parametrize(
    ("lengths", "causal", "cudnn", "in_turn"),
    [
        ([40, 24], False, True, True),
        ([40, 24], False, False, False),
        ([40, 24], True, True, False),
        ([9, 24], False, True, False),
    ],
    ids=["large images", "without cuDNN", "packed text", "small images"],
)
def test_large_images_are_left_to_cudnn(monkeypatch, lengths, causal, cudnn, in_turn):
    from torch.nn.attention import SDPBackend

    choice = SDPBackend.CUDNN_ATTENTION if cudnn else SDPBackend.FLASH_ATTENTION
    q, k, v = maker("cpu", torch.bfloat16)(3, sum(lengths), 2, 64)
    args = q, k, v, torch.tensor([0, *lengths]).cumsum(0), lengths, 0.1, causal
    assert flash_calls(args) == (1, 1)
    accel.unpatch_all()  # which forgets the routes
    monkeypatch.setattr("accel.backends.cuda.attention._LONG", 30)
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_, **__: choice.value)
    assert flash_calls(args) == ((0, 0) if in_turn else (1, 1))
    assert not fallback_reasons()


@pytest.mark.rig("triton")
def test_attention_obeys_the_users_choice_of_kernel():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    assert flash_calls(packed_text()) == (1, 1)
    with sdpa_kernel(SDPBackend.MATH):
        assert flash_calls(packed_text()) == (0, 0)
        accel.unpatch_all()  # which forgets the routes
        assert flash_calls(packed_text()) == (0, 0)
    assert "FlashAttention is switched off" in fallback_reasons(), "so no check can pass without it"
    assert flash_calls(packed_text()) == (1, 1)


@pytest.mark.rig("triton")
@pytest.mark.parametrize(("lengths", "width"), [([3, 0, 5], 64), ([3, 5], 36), ([3, 5], 136)])
def test_attention_beyond_flash_attentions_limits(lengths, width):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    assert flash_calls((*maker("cpu", torch.bfloat16)(3, 8, 2, width), offsets, lengths, 0.1, False)) == (0, 0)
    assert "heads of up to 128" in fallback_reasons()


@on_a_gpu
@each_op
def test_graph_capture_records_checked_kernels_on_the_capturing_stream(op):
    require_kernels(op, "cuda")
    args = usual_sample(op, "cuda")
    FUNCTIONS[op.name](*args)
    graph = torch.cuda.CUDAGraph()
    with kernel_calls("cuda") as calls, torch.cuda.graph(graph):
        result = FUNCTIONS[op.name](*args)
    args[0].add_(1)
    torch.manual_seed(0)  # for an op that is random
    graph.replay()
    assert calls
    torch.manual_seed(0)
    assert_close(result, op.reference(*args), 1e-5 if args[0].dtype == torch.float32 else 2e-2)


def attention_operators(work):
    """Those of PyTorch's fused attention that ran, with the lengths of their queries."""

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "attention" in func.__name__:
                seen.append((func.overloadpacket.__name__, args[0].shape[2 if args[0].dim() == 4 else 0]))
            return func(*args, **kwargs or {})

    seen = []
    work()  # the first-use check
    with Operators():
        work()
    return seen


@on_a_gpu
@pytest.mark.parametrize(
    ("lengths", "causal"),
    [([4096], True), ([4096], False), ([3000, 4000], False), ([3000, 4000], True), ([64, 256], False)],
)
def test_attention_gives_cudnn_only_shapes_that_stock_would(lengths, causal):
    q, k, v = maker("cuda", torch.bfloat16)(3, sum(lengths), 16, 72)
    args = q, k, v, torch.tensor([0, *lengths]).cumsum(0).cuda(), lengths, 0.1, causal
    stock = attention_operators(lambda: OPS["varlen_attention"].reference(*args))
    ours = attention_operators(lambda: varlen_attention(*args))
    if len(lengths) == 1 or (min(lengths) > 2000 and not causal and "cudnn" in stock[0][0]):
        assert ours == stock
    else:
        assert ours == [("_flash_attention_forward", sum(lengths))]
