"""`fused_loss` and `token_logprobs` build no logits for a head with adapters."""

import family_models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel
from accel._loss import _head
from accel._models.tiny_model import VIDEO
from helpers import assert_close, fallbacks, kernel_calls, slow_in_triton
from lora_models import adapted, step

VOCAB_SIZE = VIDEO + 1
pytestmark = pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings", "ignore:`lora_bias=True`")


class AsWideAsTheVocabulary(TorchDispatchMode):
    """The other sizes of each new tensor that has the vocabulary's."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_cast = func is torch.ops.aten._to_copy.default  # the CPU widens the weight, a slice at a time
        for t in [] if func.is_view or is_cast else tree_leaves(result):
            if torch.is_tensor(t) and VOCAB_SIZE in t.shape:
                self.sizes.add(t.numel() // VOCAB_SIZE)
        return result


def loss(model, batch):
    return model(**batch).loss


def logprobs(model, batch):
    found = accel.token_logprobs(model, entropy=True, temperature=0.7, **batch)
    return (found.logprobs + 0.1 * found.entropy).mean()


def with_an_adapted_head(dtype=torch.float32, **options):
    model = family_models.build("qwen3").to(dtype)
    model = adapted(model, target_modules=["lm_head", "o_proj"], lora_dropout=0.2, **options)
    adapted(model, "other", r=2, target_modules=["lm_head"]).base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize("loss_of", [loss, pytest.param(logprobs, marks=slow_in_triton)])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [(torch.float32, None, 1e-4), (torch.bfloat16, torch.bfloat16, 4e-2), (torch.bfloat16, None, 4e-2)],
)
def test_only_labelled_rows_and_no_gradient_for_the_frozen_head(
    target, monkeypatch, pytestconfig, loss_of, chunked, dtype, autocast, tolerance
):
    if pytestconfig.option.rig and not (pytestconfig.option.on_demand or (chunked and autocast)):
        pytest.skip("on a rig, this case runs on demand")
    model = with_an_adapted_head(dtype).to(target.device)
    if not autocast:
        model.to(dtype)  # older PEFT makes the second adapter in fp32
    stock, _ = step(model, autocast, loss_of)
    accel.patch_all(fused_loss=True, strict=True)
    if chunked:
        monkeypatch.setattr(_head, "CHUNK_BYTES", 16 * 2 * VOCAB_SIZE)
    step(model, autocast, loss_of)  # kernels are checked at their first use
    with AsWideAsTheVocabulary() as seen:
        results, _ = step(model, autocast, loss_of)
    assert_close(results, stock, tolerance)
    assert max(seen.sizes) <= (16 if chunked else 29)  # of 36 tokens; the head's gradient would be 128


def test_a_disabled_adapter_leaves_a_plain_head():
    model = with_an_adapted_head().eval()
    ids = family_models.batch("qwen3")["input_ids"]
    with model.disable_adapter():
        stock = accel.token_logprobs(model, input_ids=ids, labels=ids).logprobs
        assert fallbacks("token_logprobs") == {("unsupported", "the LM head")}
        accel.patch_all(strict=True)
        with AsWideAsTheVocabulary() as seen:
            assert_close(accel.token_logprobs(model, input_ids=ids, labels=ids).logprobs, stock)
    assert max(seen.sizes) == 2 * 17


@pytest.mark.parametrize(("option", "subject"), [("lora_bias", "the LM head"), ("use_dora", "DoraLinearVariant")])
def test_other_adapters_build_the_logits(option, subject):
    model = adapted(family_models.build("qwen3"), target_modules=["lm_head"], lora_dropout=0.2, **{option: True})
    stock, _ = step(model)
    accel.patch_all(fused_loss=True, strict=True)
    assert_close(step(model)[0], stock, 1e-4)
    assert fallbacks("fused_loss") == {("unsupported", subject)}


@pytest.mark.parametrize("loss_of", [loss, logprobs])
def test_a_head_that_is_tied_to_trained_embeddings(monkeypatch, loss_of):
    model = family_models.build("qwen3")
    weight = model.lm_head.weight = model.get_input_embeddings().weight
    model = adapted(model, target_modules=["lm_head"], lora_dropout=0.2)
    weight.requires_grad_()
    monkeypatch.setattr(_head, "CHUNK_BYTES", 16 * 2 * VOCAB_SIZE)
    stock, _ = step(model, loss_of=loss_of)
    accel.reset_status()
    accel.patch_all(fused_loss=True, strict=True)
    assert_close(step(model, loss_of=loss_of)[0], stock, 1e-4)
    assert not fallbacks()


@pytest.mark.on_demand
def test_a_compiled_model_builds_no_logits_either(monkeypatch):
    model = with_an_adapted_head()
    stock, _ = step(model)
    accel.patch_all(fused_loss=True, strict=True)
    monkeypatch.setattr(_head, "CHUNK_BYTES", 16 * 4 * VOCAB_SIZE)
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    step(model)
    with kernel_calls("cpu") as calls:
        assert_close(step(model)[0], stock, 1e-4)
    assert calls["cross_entropy"] == 2  # chunks
