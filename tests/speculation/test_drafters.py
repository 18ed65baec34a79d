"""Prompt lookup, and an assistant model."""

import family_models
import pytest
import torch
from speculating import LOOKUP, like_plain

import accel
from accel._models import tiny_model
from accel._models._building import new_model
from accel.patches.transformers.speculation.drafter import Accepted, Prompt
from accel.patches.transformers.speculation.lookup import Lookup
from generation import generate, text_batch
from helpers import fallbacks, slow_in_triton


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 4, 5, 2, 6, 7, 8, 2], [6, 7, 8]),  # the latest
        ([7, 1, 2, 1], [2, 1, 2]),
        ([0xD800, 200_000, 0, 0xD800], [200_000, 0, 0xD800]),
        ([1, 2, 3], None),
    ],
)
def test_what_is_looked_up(tokens, draft):
    lookup = Lookup(3, 8)
    lookup.start(Prompt(torch.tensor([tokens[:-1]]), None, torch.empty(0), None, False))
    found = lookup.draft([Accepted([tokens[-1:]], None)], 3)
    assert draft == (found if found is None else found[0].tolist())


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_lookup_with_images_and_video(model_type):
    options = {"sequence_bias": [[[5], 4.0], [[5, 6], 20.0], [[6, 7], 20.0]]}  # so that the answer repeats itself
    totals, *_ = like_plain(family_models.build(model_type), family_models.batch(model_type), LOOKUP, **options)
    assert totals.tokens_per_round > 2


def test_a_bad_number_of_tokens():
    accel.patch_all()
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens"):
        generate(family_models.build("qwen3"), text_batch(), prompt_lookup_num_tokens=0)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "qwen2_5_vl", "qwen3_omni_moe", "llama"])
def test_an_equal_assistant_is_always_right(model_type):
    """So it has seen the images, and its cache and positions are the model's."""
    model, assistant = family_models.build(model_type), family_models.build(model_type)
    options = {"suppress_tokens": None, "min_new_tokens": 0, "eos_token_id": None}
    totals, *_ = like_plain(model, family_models.batch(model_type), {"assistant_model": assistant}, 31, **options)
    assert (totals.rounds, totals.tokens_per_round) == (12, 5)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_an_assistant_takes_back_what_was_rejected_and_catches_up_after_a_pause(model_type):
    """The model is forced away from it for a while. Then it is right again, which it could not be on a wrong cache."""
    build = family_models.with_long_memory if model_type == "qwen3_5" else lambda: family_models.build(model_type)
    batch, counts = family_models.batch(model_type), []
    start = batch["input_ids"].shape[1]

    def lead_astray(input_ids, scores):
        counts.append(accel.status().speculation)
        return scores.roll(7, 1) if input_ids.shape[1] < start + 10 else scores

    options = {"suppress_tokens": None, "min_new_tokens": 0, "eos_token_id": None, "logits_processor": [lead_astray]}
    totals, *_ = like_plain(build(), batch, {"assistant_model": build()}, 40, **options)
    assert totals.plain_rounds >= 2 * 12
    assert (
        counts[-1].accepted_tokens - counts[-20].accepted_tokens
        == counts[-1].drafted_tokens - counts[-20].drafted_tokens
        > 0
    )


@slow_in_triton
def test_a_narrower_assistant_encodes_the_images_itself(target):
    description = tiny_model.describe()
    description["text_config"]["hidden_size"] = description["vision_config"]["out_hidden_size"] = 64
    assistant = family_models.randomised(lambda: new_model(description)).to(target.device)
    drafting = {"assistant_model": assistant, "num_assistant_tokens": 3}
    totals, *_ = like_plain(tiny_model.build().to(target.device), tiny_model.batch(target.device), drafting, 8)
    assert totals.drafted_tokens >= 2 * 3
    assert not fallbacks("speculation")


def test_a_text_model_drafts_for_a_vision_model():
    drafting = {"assistant_model": family_models.build("qwen3")}
    assert like_plain(tiny_model.build(), tiny_model.batch(), drafting, 6)[0].rounds


def test_an_assistant_that_is_not_covered_runs_stock():
    model, assistant = family_models.build("qwen3"), family_models.build("qwen3")
    assistant.model.layers[0].register_forward_hook(lambda *_: None)
    batch, options = {"input_ids": torch.tensor([[1, 2, 3]])}, {"min_new_tokens": None}
    assert not like_plain(model, batch, {"assistant_model": assistant}, 6, **options)[0].rounds
    assert fallbacks("speculation") == {("hooked", "Qwen3DecoderLayer")}
