"""ms-swift under `uint8_pixels`. `nox -s ms_swift` runs it."""

import pytest
from pixels.forms import assert_identical, both_forms
from trainers import test_ms_swift
from trainers.test_ms_swift import REWARD, SAMPLING, assert_same_and_fused, recipe, run

import accel
from accel._models import tiny_inputs, tiny_model

pytestmark, folder = test_ms_swift.pytestmark, test_ms_swift.folder


@pytest.mark.parametrize("heading", ["SFT with LoRA", "DPO", "GRPO"])
def test_the_recipe(folder, heading):
    options, command = recipe(heading)
    command += f" {SAMPLING} {REWARD}" * (heading == "GRPO")
    stock, patched = run(folder, command), run(folder, command, f"{options} --uint8-pixels")
    assert_same_and_fused(patched, stock)
    assert any(patch["has_run"] for patch in patched.status["patches"] if patch["name"] == "uint8_pixels")
    assert [each for each in patched.status["fallbacks"] if each["name"] == "uint8_pixels"] == []


@pytest.mark.parametrize("has_media", [True, False], ids=["images and a video", "its blank image"])
def test_its_own_embeddings(has_media):
    from swift.model.models import qwen
    from swift.template.base import Template

    body, processor = tiny_model.build().model, tiny_inputs.byte_level_processor(patch_size=4)
    names = ["pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"]
    batch = {name: value for name, value in tiny_model.batch().items() if has_media or name not in names}
    floats, encoded = both_forms(batch)

    def embeddings(batch):
        ids = batch["input_ids"]
        return (
            Template._get_inputs_embeds_hf(
                body.get_input_embeddings()(ids), batch, body.visual, processor, body.config
            ),
            qwen._forward_qwen3_vl_or_qwen3_omni(body, processor, ids, None, *map(batch.get, names)),
        )

    expected = embeddings(floats)
    accel.patch_all(only="uint8_pixels", uint8_pixels=True, strict=True)
    assert_identical(embeddings(encoded), expected)
