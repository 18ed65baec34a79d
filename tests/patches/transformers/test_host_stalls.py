"""How often a forward makes the host wait for the device, and that what is read once is never stale."""

import family_models
import pytest
import torch
from torch.nn import functional

import accel
from accel._models import tiny_model
from accel._models._building import new_model, token_types, transformers_release
from accel._models._released import resized
from accel._models.tiny_model import END, IMAGE, START, VIDEO
from helpers import assert_close, can_serve, kernel_calls, on_demand


def deep_model(depth, device):
    description = resized(tiny_model.describe(), layers=depth, blocks=depth)
    description["vision_config"]["deepstack_visual_indexes"] = list(range(depth - 1))
    return family_models.randomised(lambda: new_model(description, attn_implementation="sdpa")).to(device)


def media_batch(images, videos, device):
    """Images and one-frame videos take turns, as far as there are both."""
    kinds = [kind for turn in range(max(images, videos)) for kind, n in ((IMAGE, images), (VIDEO, videos)) if turn < n]
    ids = torch.tensor([[token for kind in kinds for token in (1, START, kind, kind, END)]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **token_types(ids, IMAGE, VIDEO)}
    generator = torch.Generator().manual_seed(0)
    for count, pixels, grids in ((images, "pixel_values", "image"), (videos, "pixel_values_videos", "video")):
        if count:
            inputs[pixels] = torch.randn(8 * count, 96, generator=generator)
            inputs[f"{grids}_grid_thw"] = torch.tensor([[1, 2, 4]] * count)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@family_models.on_demand_on_rigs
@pytest.mark.parametrize("with_video", [on_demand(False), True])
def test_ten_host_syncs_at_most_whatever_the_depth_and_the_number_of_images(target, with_video):
    # Where the CPU plays the device, the counter takes the tensors that the tower makes on the host for the device's.
    if target.device == "cpu" and transformers_release() < (5, 15):
        pytest.skip("this release makes some for each image")
    miscounted = (1 + with_video) * (target.device == "cpu")
    small, large = (
        (deep_model(depth, target.device), media_batch(count, with_video * count, target.device))
        for depth, count in ((2, 2), (3, 4))
    )
    assert family_models.host_syncs(*large) > 30
    accel.patch_all(strict=True)
    assert family_models.host_syncs(*small) == family_models.host_syncs(*large) <= 10 + miscounted


@pytest.mark.cuda_ci
def test_a_vision_block_attends_once(target, monkeypatch):
    if not can_serve("varlen_attention", target.device):
        pytest.skip("attention is left to PyTorch")
    tower, batch = deep_model(3, target.device).model.visual.bfloat16(), media_batch(5, 0, target.device)
    accel.patch_all(strict=True)
    tower(batch["pixel_values"], batch["image_grid_thw"])  # the first use is checked against SDPA
    monkeypatch.delattr(functional, "scaled_dot_product_attention")
    with kernel_calls(target.backend) as calls:
        tower(batch["pixel_values"], batch["image_grid_thw"])
    assert calls["varlen_attention"] == 3


def test_images_and_videos_in_turn_get_their_own_deepstack_features(target):
    model, batch = deep_model(3, target.device), media_batch(3, 2, target.device)
    stock = tiny_model.train(model, batch)
    accel.patch_all(only="deepstack", strict=True)
    assert_close(tiny_model.train(model, batch), stock, 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_are_refilled_in_place_are_read_anew(target, mode):
    model = deep_model(2, target.device)
    with mode():
        batch = media_batch(2, 1, target.device)
        accel.patch_all(only=["vision_grids", "deepstack"], strict=True)
        model(**batch)
        batch["image_grid_thw"][0, 1:] = batch["image_grid_thw"][0, 1:].flip(0)
        for name in {"input_ids", "mm_token_type_ids"} & batch.keys():
            batch[name].copy_(batch[name].roll(-1, 1))
        patched = model(**batch).logits
        assert not any(vars(tensor) for tensor in batch.values())
        accel.unpatch_all()
        assert_close(patched, model(**batch).logits)
