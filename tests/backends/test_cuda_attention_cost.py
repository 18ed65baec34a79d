"""Packing and `compact` fall back where the model's own attention kernel is estimated to win."""

from functools import partial

import family_models
import pytest
import torch
from cuda_attention import (
    BF16,
    PROMPT,
    Attentions,
    each_op,
    packed,
    pretend,
    repays_at_8b,
    text_model,
)
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import accel
import accel.plugin
from accel._dispatch._select import validate
from accel._models._families import FAMILIES
from accel._registry._op import OPS
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.packing.cost import compacting_repays
from helpers import assert_close, fallbacks
from shared_batches import batch_of, like_stock, step

pytestmark = pytest.mark.rig("cuda")
NOT_REPAID = {("no gain", "the model's own attention kernel")}


@pytest.mark.parametrize(("lengths", "repaid"), [((60, 2), False), ((31, 31), True)])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_long_sample_is_left_to_blackwells_cudnn(cudnn, monkeypatch, lengths, repaid, reentrant):
    pretend(monkeypatch, (10, 0))
    model, batch = text_model().train(), packed(*lengths)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run():
        model.zero_grad()
        with Attentions() as seen:
            model(**batch, labels=batch["input_ids"]).loss.backward()
        return model.get_input_embeddings().weight.grad, seen.given_to_cudnn()

    stock, stocks_shapes = run()
    accel.patch_all(only=["packed_attention"], strict=True)
    gradient, shapes = run()
    assert stocks_shapes
    assert shapes == (set() if repaid else stocks_shapes)
    assert fallbacks() == (set() if repaid else NOT_REPAID)
    assert_close(gradient, stock, 2e-2 if repaid else 1e-2)


@pytest.mark.parametrize("lengths", [(60, 2), (31, 31)], ids=["not repaid", "repaid"])
def test_the_estimate_leaves_selective_checkpointing_alone(cudnn, monkeypatch, lengths):
    """That hands out saved results by their order, so a layer must call the same operators in both of its runs."""

    def all_but_matmuls(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if "mm" in str(operator) else CheckpointPolicy.MUST_SAVE

    def gradient():
        loss = model(**batch, labels=batch["input_ids"]).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)

    pretend(monkeypatch, (10, 0))
    model, batch = text_model().train(), packed(*lengths)
    contexts = partial(create_selective_checkpoint_contexts, all_but_matmuls)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    stock = gradient()
    accel.patch_all(only=["packed_attention"], strict=True)
    assert_close(gradient(), stock, 2e-2)


def test_linear_attention_keeps_samples_apart_beside_stocks_mask(cudnn, generation, monkeypatch):
    """Also in a layer on another device, to which the masks are moved."""
    if generation < 9:
        pytest.skip("cuDNN takes heads of 256 from Hopper on")
    pretend(monkeypatch, (10, 0))
    model = family_models.build("qwen3_5", "sdpa").to("cuda", BF16).model.language_model
    first = model.layers[0]
    model.layers.append(first)  # so that a linear attention follows a full one
    model.config.layer_types = [*model.config.layer_types, "linear_attention"]
    model.config.num_hidden_layers += 1
    attend = first.forward

    def moving_the_mask(*args, attention_mask, **options):
        moved = attention_mask if attention_mask is None else attention_mask.cpu().cuda()
        return attend(*args, attention_mask=moved, **options)

    batch = packed(60, 2)
    alone = model(input_ids=batch["input_ids"][:, 60:], use_cache=False).last_hidden_state
    accel.patch_all(only=["packed_attention"], strict=True)
    first.forward = moving_the_mask
    assert_close(model(**batch).last_hidden_state[:, 60:], alone, 2e-2)
    assert fallbacks("packed_attention") == NOT_REPAID


@each_op
@pytest.mark.parametrize("raises", [False, True])
def test_the_estimate_treats_a_plugins_kernel_as_the_dispatcher_does(add_plugin, name, raises):
    """Its `refuses` sees valid arguments, and an error in it only switches the kernel off."""

    def refuses(*args):
        validate(OPS[name], args)
        if raises:
            raise RuntimeError("no driver")

    kernel = accel.plugin.Kernel(name, lambda *args: OPS[name].reference(*args), refuses=refuses, composite=True)
    add_plugin(accel.Backend("mine", "cuda", lambda: [kernel]))
    rows = [[*PROMPT, 30, 31], [*PROMPT, 40]] if name == "prefix_attention" else [PROMPT, [30, 31]]
    model, batch = text_model(), batch_of(rows, device="cuda")
    like_stock(lambda: step(model, batch), 2e-2, only=["packed_attention", "mine"])
    (mine,) = (k for k in accel.status().kernels if k.backend == "mine")
    assert (mine.state == "off", mine.calls) == (raises, 0 if raises else 2)


@pytest.mark.parametrize(
    ("implementation", "tokens", "shared", "padding", "repaid"),
    [
        ("flash_attention_3", 16384, 2048, 0, False),
        ("kernels-community/vllm-flash-attn3", 16384, 2048, 0, False),
        ("flash_attention_4", 16384, 0, 2048, False),
        ("sdpa", 16384, 2048, 0, False),
        ("sdpa", 16384, 0, 1, True),  # stock then has a mask, and skips nothing
        ("flash_attention_3", 16384, 15360, 0, True),
        ("flash_attention_3", 512, 64, 0, True),
        ("flash_attention_2", 16384, 0, 1, True),
        ("eager", 16384, 0, 1, True),
    ],
)
def test_what_repays_flash_attention_2_on_hopper(cudnn, monkeypatch, implementation, tokens, shared, padding, repaid):
    pretend(monkeypatch, (9, 0))
    assert repays_at_8b(implementation, tokens, shared, padding) == repaid
    pretend(monkeypatch, (8, 0))
    assert repays_at_8b(implementation, tokens, shared, padding), "where no kernel is faster"


def test_compact_leaves_a_batch_to_cudnn_and_says_so(cudnn, monkeypatch):
    pretend(monkeypatch, (9, 0))
    model, prompt = text_model(), [1 + n % 200 for n in range(300)]
    batch = batch_of([prompt, prompt[:20] + prompt[:19:-1]], device="cuda")
    saved = like_stock(lambda: step(model, batch), 2e-2, only=["packed_attention"])
    assert (saved.shared_tokens, fallbacks()) == (0, NOT_REPAID)
    assert like_stock(
        lambda: step(model, batch_of([prompt] * 2, device="cuda")), 2e-2, only=["packed_attention"]
    ).shared_tokens


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES if "compact" in family.patches])
def test_the_estimate_can_read_each_familys_config(monkeypatch, model_type):
    pretend(monkeypatch, (9, 0))
    config = family_models.build(model_type).config.get_text_config()
    config._attn_implementation_internal = "flash_attention_3"
    real, embeds = torch.ones(2, 4096, dtype=torch.bool), torch.empty(1, dtype=BF16, device="cuda")
    for shared in (256, 4096):
        layout = Layout.of(real, ~real, [0, 0], [0, shared], torch.device("cpu"))
        assert compacting_repays(config, embeds, layout) == (shared == 4096)
