"""Under FlashAttention, the lengths of packed samples are found before the layers, and the results are stock's."""

import family_models
import pytest
import torch

import accel
from accel._models._building import transformers_release
from accel._models._families import BY_TYPE, FAMILIES
from helpers import assert_close, fallbacks, lacks_tensor_cores, wrap_forward
from host_syncs import syncs_in_the_layers
from rigs import flash_attn
from shared_batches import GROUP, as_text, flash_bounds, packed_batch, step


def like_stock(run, tolerance=1e-5):
    """Returns in how many layers stock searched for the samples, and in how many it did under accel."""
    with flash_attn.searches() as before:
        stock = run()
    accel.patch_all(only=["flash_lengths", "vision_grids"], strict=True)
    with flash_attn.searches() as after:
        assert_close(run(), stock, tolerance)
    return sum(before), sum(after)


@pytest.mark.parametrize("model_type", [f.model_type for f in FAMILIES if "flash_lengths" in f.patches])
def test_each_family(model_type):
    if model_type.startswith("qwen3_5") and transformers_release() <= (5, 3):
        pytest.skip("stock gives FlashAttention the bounds of each axis of the positions")
    model, family = family_models.build(model_type), BY_TYPE[model_type]
    positions = torch.cat([torch.arange(length) for length in (5, 3, 4)])[None]
    batch = {"input_ids": positions + 3, "position_ids": positions.expand(4, 1, -1) if family.vision else positions}
    with flash_attn.as_the_implementation(model):
        assert like_stock(lambda: step(model, batch)) == (family_models.attention_layers(model), 0)


@pytest.fixture
def model():
    with flash_attn.as_the_implementation(family_models.build("qwen3")) as model:
        yield model


@pytest.mark.parametrize("positions", [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 5, 6], [0, 0, 0, 0]], ids=str)
def test_any_positions(model, positions):
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4]]), "position_ids": torch.tensor([positions])}
    assert like_stock(lambda: step(model, batch)) == (2, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert like_stock(lambda: step(model, packed_batch(model, as_text(GROUP)))) == (4, 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_layer_that_is_given_other_positions_goes_by_those(model, in_place):
    def one_sample(_, args, options):
        counted = torch.arange(options["position_ids"].shape[1])[None]
        return args, options | {"position_ids": options["position_ids"].copy_(counted) if in_place else counted}

    wrap_forward(model.model.layers[1], one_sample)
    assert like_stock(lambda: step(model, packed_batch(model, as_text(GROUP)))) == (2, 1)


def test_a_change_in_place_shows_under_inference_mode_too(model):
    def one_sample(_, args, options):
        options["position_ids"].copy_(torch.arange(options["position_ids"].shape[1]))

    wrap_forward(model.model.layers[1], one_sample)
    run = torch.inference_mode()(lambda: model(**packed_batch(model, as_text(GROUP)), use_cache=False).logits)
    assert like_stock(run) == (2, 1)


def test_another_librarys_attention_is_given_stocks_arguments(model, monkeypatch):
    from transformers.integrations import flash_attention

    stock = flash_attention._flash_attention_forward
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda *args, **kwargs: stock(*args, **kwargs))
    assert like_stock(lambda: step(model, packed_batch(model, as_text(GROUP)))) == (2, 2)
    assert fallbacks("flash_lengths") == {("replaced", "_flash_attention_forward")}


@pytest.mark.cuda_ci
@pytest.mark.parametrize("with_bounds", [False, True])
def test_no_layer_syncs_with_the_host(target, with_bounds):
    if target.device == "cpu" or lacks_tensor_cores(target.device):
        pytest.skip("this needs a device with FlashAttention")
    model = family_models.build("qwen3" if with_bounds else "qwen3_vl").to(target.device, torch.bfloat16)
    batch = packed_batch(model, as_text(GROUP) if with_bounds else GROUP, target.device) | {"use_cache": False}
    batch |= flash_bounds(batch) if with_bounds else {}
    with flash_attn.as_the_implementation(model), torch.no_grad():
        with syncs_in_the_layers() as before:
            stock = model(**batch).logits
        accel.patch_all(strict=True)
        model(**batch)  # a kernel's first use reads its results
        with syncs_in_the_layers() as after:
            assert_close(model(**batch).logits, stock, 3e-2)
    assert before.total() or (with_bounds and target.backend == "cuda")
    assert not after
