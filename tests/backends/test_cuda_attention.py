"""Which kernel attends on a GPU, and on what shapes."""

import pytest
import torch
from cuda_attention import (
    BF16,
    CUDNN,
    EFFICIENT,
    FLASH,
    FORWARD_AND_BACKWARD,
    MATH,
    PROMPT,
    Attentions,
    each_op,
    inputs,
    operators,
    packed,
    pretend,
    text_model,
)
from torch.nn.attention import sdpa_kernel

import accel
from accel._dispatch._accuracy import compare
from accel._dispatch._select import candidates_for
from accel._registry._op import OPS
from accel.ops._varlen_attention import varlen_attention
from helpers import assert_close, fallbacks
from shared_batches import batch_of

pytestmark = pytest.mark.rig("cuda")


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
def test_all_sequences_go_to_flash_attention_at_once(ampere, change):
    q, k, v, offsets, *rest = inputs("varlen_attention", [1, 30, 9])
    q, offsets = change(q, offsets)
    assert operators("varlen_attention", (q, k, v, offsets, *rest)) == FORWARD_AND_BACKWARD


@each_op
def test_heads_of_256_get_flash_attention(ampere, name):
    assert operators(name, inputs(name, width=256)) == FORWARD_AND_BACKWARD
    assert not fallbacks()


@pytest.mark.parametrize(("lengths", "width"), [([3, 0, 5], 64), ([3, 5], 36), ([3, 5], 264)])
def test_attention_beyond_flash_attentions_limits(lengths, width):
    args = inputs("varlen_attention", lengths, width, causal=False, dtype=torch.float16)
    assert "_flash_attention_forward" not in operators("varlen_attention", args)
    assert fallbacks() == {("unsupported", "the cuda kernel")}


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1)], ids=str)
def test_the_widths_that_have_no_backward_on_some_cards(monkeypatch, capability):
    pretend(monkeypatch, capability)
    op = OPS["varlen_attention"]
    kernel = candidates_for(op, torch.device("cuda", 0))[-1]
    for width in (192, 200, 224, 232):
        args = inputs(op.name, width=width)
        assert not kernel.refusal(args)
        lacks_it = width in (200, 224) and capability not in [(8, 0), (9, 0)]
        assert bool(kernel.refusal(op.needing_gradients(args))) == lacks_it


@each_op
def test_attention_obeys_the_users_choice_of_kernel(ampere, name):
    args = inputs(name)
    assert operators(name, args) == FORWARD_AND_BACKWARD
    with sdpa_kernel(MATH):
        assert set(operators(name, args)) == {"_safe_softmax"}
        accel.unpatch_all()  # which forgets the routes
        assert set(operators(name, args)) == {"_safe_softmax"}
    assert fallbacks() == {("unsupported", "the cuda kernel")}, "so no check can pass without it"
    assert operators(name, args) == FORWARD_AND_BACKWARD


@each_op
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_check_is_the_same_whatever_sdpa_would_choose(ampere, name, dtype):
    op, allowed = OPS[name], []
    kernel, args = candidates_for(op, torch.device("cuda", 0))[-1].kernel, inputs(name, [7, 150], 128, dtype=dtype)
    for others in ([], [MATH], [EFFICIENT, MATH], [CUDNN, EFFICIENT, MATH]):
        with sdpa_kernel([*others, FLASH], set_priority=True), Attentions() as seen:
            allowed.append([error.allowed for error in compare(op, kernel.forward, args, backward=True)])
        assert seen.names == FORWARD_AND_BACKWARD, "the kernel's own, so cuDNN plans nothing for a check"
    assert allowed[1:] == [pytest.approx(allowed[0], rel=0.01)] * 3


@pytest.mark.parametrize(
    ("lengths", "causal", "in_turn"),
    [([40, 24], False, True), ([40, 24], True, False), ([9, 24], False, False)],
    ids=["large images", "packed text", "small images"],
)
def test_large_images_are_left_to_cudnn(cudnn, monkeypatch, lengths, causal, in_turn):
    monkeypatch.setattr("accel.backends.cuda.attention._LONG", 30)
    args = inputs("varlen_attention", lengths, causal=causal)
    for _ in range(2):  # each setting comes first once, and is not remembered for the other
        with sdpa_kernel([FLASH, MATH]):
            assert operators("varlen_attention", args) == FORWARD_AND_BACKWARD
        by_cudnn = [True] * 4 if in_turn else [False] * 2
        assert ["cudnn" in name for name in operators("varlen_attention", args)] == by_cudnn
        accel.unpatch_all()  # which forgets the routes
        assert ["cudnn" in name for name in operators("varlen_attention", args)] == by_cudnn
    assert fallbacks() == ({("unsupported", "the cuda kernel")} if in_turn else set())


def test_one_image_is_stocks_call_and_one_row_of_text_is_not(cudnn):
    image, text = (inputs("varlen_attention", [37], causal=causal) for causal in (False, True))
    assert ["cudnn" in name for name in operators("varlen_attention", image, varlen_attention)] == [True] * 2
    assert operators("varlen_attention", text, varlen_attention) == FORWARD_AND_BACKWARD


@each_op
def test_the_references_give_cudnn_no_length_of_text(cudnn, name):
    assert set(operators(name, inputs(name), OPS[name].reference)) == {
        "_efficient_attention_forward",
        "_efficient_attention_backward",
    }


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_references_stay_off_the_math_kernel(monkeypatch, name, dtype):
    """Before torch 2.14 the memory-efficient kernel takes no grouped heads. In fp32 or on a T4, no other does."""
    choose, attend = torch._fused_sdp_choice, torch.nn.functional.scaled_dot_product_attention

    def as_before(function):
        def call(q, *args, enable_gqa=False, **options):
            with sdpa_kernel(MATH if enable_gqa else [EFFICIENT, MATH]):
                return function(q, *args, enable_gqa=enable_gqa, **options)

        return call

    monkeypatch.setattr(torch, "_fused_sdp_choice", as_before(choose))
    monkeypatch.setattr("accel.ops._attention.sdpa_kernels.scaled_dot_product_attention", as_before(attend))
    names = operators(name, inputs(name, dtype=dtype), OPS[name].reference)
    assert ["efficient" in name for name in names] == [True] * 4


@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize(
    "batch",
    [
        lambda: packed(9, 14, 5),
        lambda: batch_of([PROMPT], [5], "cuda"),
        lambda: batch_of([[*PROMPT, 30, 31], [*PROMPT, 40]], device="cuda"),
    ],
    ids=["a packed row", "a lone padded row", "a shared prompt"],
)
def test_a_model_gives_cudnn_none_of_its_new_lengths(cudnn, batch, width):
    model, batch = text_model(width), batch()
    stock = model(**batch).logits
    accel.patch_all(only=["packed_attention"], compact=True, strict=True)
    with Attentions() as seen:
        logits = model(**batch).logits
    assert seen.names == ["_flash_attention_forward"] * 2
    real = batch.get("attention_mask", batch["input_ids"]) != 0
    assert_close(logits[real], stock[real], 2e-2)


@pytest.mark.parametrize("allowed", [CUDNN, FLASH], ids=lambda kernel: kernel.name)
def test_the_reference_runs_where_no_allowed_kernel_takes_its_shapes(ampere, allowed):
    """Stock's whole rows may suit that kernel, while single queries, or a mask for a prefix, do not."""
    name = "prefix_attention"
    with sdpa_kernel(allowed):
        assert operators(name, inputs(name, [9, 1]), OPS[name].reference)


def test_a_packed_row_runs_where_stocks_mask_has_no_kernel(ampere):
    model, batch = text_model(), packed(9, 14)
    stock = model(**batch).logits
    accel.patch_all(only=["packed_attention"], strict=True)
    with sdpa_kernel(FLASH):
        assert_close(model(**batch).logits, stock, 2e-2)
