"""Qwen3-Omni's thinker in the real engine, with audio, images and video."""

import media
import pytest

import accel
import omni_rollout
import rollout
from helpers import fallbacks, kernel_calls
from omni_rollout import PROCESSING, REQUESTS

pytestmark = [pytest.mark.rig("vllm"), pytest.mark.on_demand]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    checkpoint = omni_rollout.save_checkpoint(tmp_path_factory.mktemp("omni"), media.thinker())
    with rollout.in_this_process(checkpoint, mm_processor_kwargs=PROCESSING) as llm:
        llm.stock = rollout.from_vllm(llm, REQUESTS)
        yield llm


def assert_like_transformers(answers, model):
    first = 2 if rollout.is_vllm_0_23() else 0  # where stock's positions for images and video are one off
    expected = rollout.from_model(model, omni_rollout.processor(), REQUESTS[first:], **PROCESSING)
    rollout.assert_same(answers[first:], expected)


def test_stocks_answers_from_the_fused_layers(llm):
    assert_like_transformers(llm.stock, media.thinker())
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        rollout.assert_same(rollout.from_vllm(llm, REQUESTS), llm.stock)
    steps = calls["rms_norm"]  # the first layer's
    assert steps > rollout.STEPS
    assert calls["add_layer_norm"] == 4  # two blocks, for the image and for the video
    assert calls["norm_rotary_qk"] == 2 * steps
    assert calls["rotary_qk"] == calls["add_layer_norm"] + steps  # one table for each step
    assert not fallbacks("vllm_vision")


def test_pushed_weights_give_the_trained_models_log_probs(llm):
    model = rollout.trained(media.thinker(), experts=True)
    accel.patch_all(strict=True)
    try:
        rollout.push(llm, model)
        answers = rollout.from_vllm(llm, REQUESTS)
    finally:
        rollout.push(llm, media.thinker())
    assert_like_transformers(answers, model)
    assert all(new[0] != pytest.approx(old[0], abs=0.01) for new, old in zip(answers, llm.stock, strict=True))
