"""Unchanged programs, from the real processor to the model."""

import shutil

import pytest
import torch
import transformers
from pixels.forms import FRAMES, assert_identical

import accel
import rollout
from accel._models import tiny_inputs, tiny_model
from accel.batching import Collator
from documented_runs import SCRIPTS, assert_same_logs, save_checkpoint, stock_and_patched
from helpers import fallbacks

pytest.importorskip("torchvision")
IMAGE = {"type": "image", "image": tiny_inputs.generated_image().resize((24, 16))}
CHAT = [{"role": "user", "content": [IMAGE, {"type": "text", "text": "What is it?"}]}]


def only_bytes():
    accel.patch_all(only="uint8_pixels", uint8_pixels=True, strict=True)


def assert_ran():
    assert any(patch.has_run for patch in accel.status().patches if patch.name == "uint8_pixels")
    assert not fallbacks("uint8_pixels")


def test_generate_with_images_and_a_video():
    model, processor = tiny_model.build(), tiny_inputs.byte_level_processor(patch_size=4)
    expected = rollout.from_model(model, processor)
    only_bytes()
    assert processor.image_processor(IMAGE["image"], return_tensors="pt").pixel_values.dtype == torch.uint8
    assert rollout.from_model(model, processor) == expected
    assert_ran()


def test_pipeline():
    model, processor = tiny_model.build().bfloat16(), tiny_inputs.byte_level_processor(patch_size=4)
    pipeline = transformers.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    features = []
    model.model.visual.merger.register_forward_hook(lambda _, args, output: features.append(output))
    expected = pipeline(text=CHAT, max_new_tokens=4, do_sample=False, return_full_text=False)
    only_bytes()
    assert pipeline(text=CHAT, max_new_tokens=4, do_sample=False, return_full_text=False) == expected
    assert_identical(*features)
    assert_ran()


def test_the_collator():
    model, processor = tiny_model.build(), tiny_inputs.byte_level_processor(patch_size=4)
    chat = [*CHAT, {"role": "assistant", "content": [{"type": "text", "text": "A set"}]}]

    def collated():
        sample = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        return Collator(model.config, processor)([sample, sample])

    accel.patch_all()
    floats = collated()
    expected = model(**floats).loss
    accel.patch_all(uint8_pixels=True)
    batch = collated()
    assert [batch[name].dtype for name in FRAMES if name in batch] == [torch.uint8]
    assert_identical(model(**batch).loss, expected)


@pytest.mark.on_demand
def test_trl_s_sft_dpo_and_grpo(tmp_path):
    """With all the weights, and with PEFT's LoRA."""
    pytest.importorskip("trl", minversion="1.16")
    save_checkpoint(tmp_path / "model")
    shutil.copy(SCRIPTS / "with_trl.py", tmp_path / "train.py")
    stock, patched, status = stock_and_patched("trl.md", tmp_path, ACCEL_OPTIONS="uint8_pixels")
    assert len(patched) == 6
    for job, found in patched.items():
        assert_same_logs(found["logs"], stock[job]["logs"])
    assert any(patch["has_run"] for patch in status["patches"] if patch["name"] == "uint8_pixels")
    assert [each for each in status["fallbacks"] if each["name"] == "uint8_pixels"] == []
