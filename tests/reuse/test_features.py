"""The vision encoder runs once for an image."""

import copy

import family_models
import pytest
import torch
from reusing import WITH_TOWERS, features, like_stock, rows_through
from torch.utils._pytree import tree_leaves

import accel
from accel._models import tiny_model
from generation import with_lora
from helpers import fallbacks, kernel_calls, slow_in_triton
from shared_batches import GROUP, batch_of, step


def frozen(model):
    model.model.visual.requires_grad_(False)
    return model


@pytest.mark.parametrize("model_type", WITH_TOWERS)
@torch.no_grad()
def test_only_new_images_are_encoded(model_type):
    model, rows = family_models.build(model_type), []

    def program():
        with rows_through(next(p for n, p in model.named_parameters() if "patch_embed" in n)) as counts:
            outputs = [features(model, *each) for each in (["cat"], ["flag", "cat", "dog", "flag"], ["dog", "cat"])]
        rows.append(counts)
        return outputs

    totals = like_stock(program)
    assert rows == [[16, 48, 32], [16, 24]]
    assert (totals.images_encoded, totals.encoder_hits) == (3, 4)
    assert not fallbacks("reuse")


@slow_in_triton
@pytest.mark.cuda_ci
def test_images_and_videos_in_a_forward(target):
    model, batch = tiny_model.build().to(target.device), tiny_model.batch(target.device)
    program = torch.no_grad()(lambda: [model(**batch).logits[batch["attention_mask"] == 1] for _ in range(2)])
    totals = like_stock(program, target.device)
    assert totals.encoder_hits == totals.images_encoded > 0
    assert (totals.host_bytes if target.device == "cpu" else totals.device_bytes) > 0
    with kernel_calls(target.backend) as calls:
        program()
    assert not calls["add_layer_norm"]


@pytest.mark.parametrize("options", [{}, {"compact": True, "mixed_batches": True, "fused_loss": True}], ids=str)
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_a_frozen_encoder_runs_once_across_rollout_reference_and_updates(options, checkpointing):
    batch = batch_of(GROUP)

    def program():
        reference, model = tiny_model.build(), with_lora(tiny_model.build())
        with torch.inference_mode():
            model.generate(**batch_of([GROUP[0]]), max_new_tokens=2)
        with torch.no_grad():
            reference(**batch)
            with model.disable_adapter():
                model(**batch)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
            model.enable_input_require_grads()
        results = []
        for _ in range(2):
            results.append({name: value.clone() for name, value in step(model, batch).items() if name != "logits"})
            torch.optim.SGD(model.parameters(), 0.1).step()
        return results

    assert like_stock(program, **options).images_encoded == 1


def test_an_encoder_that_is_trained_gets_its_gradients():
    model, batch = tiny_model.build(), batch_of(GROUP)

    def program():
        with torch.no_grad():
            model(**batch)
        return step(model, batch)

    assert like_stock(program).encoder_hits == 2  # the repeats within the first call
    assert fallbacks("reuse") == {("unsupported", "the vision encoder")}


def test_saliency():
    model, batch = frozen(tiny_model.build()), batch_of(GROUP)

    def program():
        step(model, batch)
        pixels = batch["pixel_values"].clone().requires_grad_()
        step(model, batch | {"pixel_values": pixels})
        return pixels.grad

    like_stock(program)
    assert fallbacks("reuse") == {("unsupported", "the pixels")}


def test_features_have_a_gradient_where_stock_gives_them_one():
    model = frozen(tiny_model.build())
    model.model.visual.get_input_embeddings = lambda: model.model.visual.patch_embed  # as ms-swift sets it
    model.enable_input_require_grads()
    totals = like_stock(lambda: [t.requires_grad for _ in range(2) for t in tree_leaves(features(model, "cat"))])
    assert totals.encoder_hits == 1


@torch.no_grad()
def test_the_result_is_the_callers_to_change():
    model = tiny_model.build()

    def program():
        for _ in range(2):
            for tensor in tree_leaves(features(model, "cat")):
                tensor.zero_()
        return features(model, "cat")

    assert like_stock(program).encoder_hits == 2


@torch.no_grad()
def test_pixels_that_are_changed_in_place_and_another_grid():
    tower, batch = tiny_model.build().model.visual, batch_of([["cat"]])

    def program():
        pixels, grid = batch["pixel_values"].clone(), batch["image_grid_thw"]
        first = tower(pixels, grid)
        pixels.data[-1, -1] *= -1
        return first, tower(pixels, grid), tower(pixels, torch.tensor([[1, 2, 8]])), tower(pixels.flip(0), grid)

    assert like_stock(program).encoder_hits == 0


@torch.no_grad()
def test_hooks_on_the_encoder_itself_see_every_call():
    model = tiny_model.build()

    def program():
        seen = []
        with model.model.visual.register_forward_hook(lambda _, args, output: seen.append((args[0], output))):
            features(model, "cat")
            features(model, "dog", "cat")
        return seen

    assert like_stock(program).encoder_hits == 1


@torch.no_grad()
def test_hidden_states_are_computed():
    model = tiny_model.build()
    like_stock(lambda: [features(model, "cat"), features(model, "cat", output_hidden_states=True)])
    assert fallbacks("reuse") == {("unsupported", "output_hidden_states")}


@torch.no_grad()
def test_a_copy_of_the_model_that_moves_on_has_its_own_entries():
    model = tiny_model.build()

    def program():
        other = copy.deepcopy(model)
        results = [features(model, "cat"), features(other, "cat")]
        other.model.visual.merger.linear_fc2.bias.data += 1
        return [*results, features(other, "cat"), features(model, "cat")]

    totals = like_stock(program)
    assert (totals.images_encoded, totals.encoder_hits) == (2, 2)


@torch.no_grad()
def test_pixels_that_do_not_fit_their_grid_raise_as_in_stock():
    tower, batch = tiny_model.build().model.visual, batch_of([["cat"]])
    accel.patch_all(reuse=True)
    with pytest.raises(RuntimeError, match="size"):
        tower(batch["pixel_values"][:12], batch["image_grid_thw"])
