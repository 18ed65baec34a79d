"""Qwen3.5's delta nets, gated attention and shared expert, against PyTorch's counter."""

import json
import sys

import pytest
import qwen3_5_models
import torch
from torch.utils.flop_counter import FlopCounterMode

from accel import flops
from accel._models import tiny_model
from accel.flops import _batch
from helpers import assert_close

each_model = pytest.mark.parametrize("model_type", qwen3_5_models.MODEL_TYPES)


def built(model_type):
    model = qwen3_5_models.build(model_type)
    model.config.text_config._experts_implementation = "eager"  # the counter does not see grouped_mm
    return model


def recurrence(q, k, v, g, beta, **_):
    """The delta rule as it is defined, in matmuls. The tensors are [row, token, head, width]."""
    q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2)[..., None, :] for t in (q / q.shape[-1] ** 0.5, k))
    state, results = torch.zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1], requires_grad=True), []
    for i in range(v.shape[1]):
        state = state * g[:, i, :, None, None].exp()
        state = state + k[:, i].mT @ (beta[:, i, :, None, None] * (v[:, i, :, None] - k[:, i] @ state))
        results.append(q[:, i] @ state)
    return torch.stack(results, 1).squeeze(-2), None


def counted(model, batch, backward):
    """The logits and the FLOPs. The counter takes a convolution's padding for work, and its backward for ungrouped."""

    def convolution(x, weight, *_, out_shape, **__):
        return 2 * torch.Size(weight).numel() * x[0] * (x[2] if len(x) == 3 else 1)

    def its_backward(grad, x, weight, *rest, out_shape):
        return sum(rest[-1][:2]) * convolution(x, weight, out_shape=None)

    formulas = {torch.ops.aten.convolution: convolution, torch.ops.aten.convolution_backward: its_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        logits = model(**batch, use_cache=False).logits
        if backward:
            logits.sum().backward()
    return logits, counter.get_total_flops()


@each_model
@pytest.mark.parametrize(
    "options",
    [{}, {"backward": False}, {"frozen_vision": True, "frozen_text": True}],
    ids=["training", "forward", "all frozen"],
)
def test_equals_pytorchs_counter_on_the_recurrence(model_type, options, monkeypatch):
    model, batch = built(model_type), tiny_model.batch()
    model.requires_grad_(not options.get("frozen_text")).get_input_embeddings().requires_grad_()
    stock = model(**batch, use_cache=False).logits
    monkeypatch.setattr(sys.modules[type(model).__module__], "torch_chunk_gated_delta_rule", recurrence)
    for layer in model.get_decoder().layers[::2]:
        layer.linear_attn.chunk_gated_delta_rule = recurrence  # where older releases keep it
    logits, total = counted(model, batch, options.get("backward", True))
    assert_close(logits, stock, 1e-4)

    rows, length = batch["input_ids"].shape
    ours = flops.count(model.config, [length] * rows, batch["image_grid_thw"], batch["video_grid_thw"], **options)
    # The rotary angles are a matmul too, for three axes and 32 frequencies.
    assert total - ours.total - ours.text_attention in (0, 2 * 3 * 32 * rows * length)


def test_stocks_chunks_only_add_the_products_within_each():
    model = built("qwen3_5")
    _, total = counted(model, {"input_ids": torch.ones(1, 128).long()}, backward=False)
    ours = flops.count(model.config, [128], backward=False)
    rest = total - ours.total - ours.text_attention
    pairs = 2 * 4 * 128 * 64  # in two layers of four heads
    # Older releases apply the inverse of a chunk's triangular system by two more matmuls.
    added = [2 * pairs * (2 * 16 + 32), 2 * pairs * (3 * 16 + 2 * 32)]
    assert rest in added or rest - 2 * 3 * 32 * 128 in added


@each_model
def test_a_config_file_counts_as_its_object(model_type):
    config = type(built(model_type).config)()  # of a released size
    saved = json.loads(config.to_json_string(use_diff=False))
    expected = flops.count(config, [99], [[1, 4, 4]])
    assert flops.count(saved, [99], [[1, 4, 4]]) == expected
    del saved["text_config"]["layer_types"]
    assert flops.count(saved, [99], [[1, 4, 4]]) == expected
    saved["text_config"]["full_attention_interval"] = 1
    assert flops.count(saved, [99]).delta_rule == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("layer_types", ["linear_attention"]), ("layer_types", 4), ("linear_num_value_heads", None)],
    ids=str,
)
def test_a_damaged_config_is_named(name, value):
    saved = built("qwen3_5").config.to_dict()
    saved["text_config"][name] = value
    with pytest.raises(ValueError, match=name):
        flops.count(saved, [8])


def test_the_callback_counts_the_delta_rule_by_tokens_and_attention_by_samples():
    config, work = built("qwen3_5").config, _batch.Work()
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    work.add(_batch.noted((torch.zeros(1, 5),), packed, None), config, {}, is_split=False)
    assert work.text == flops.count(config, [3, 2]).total
