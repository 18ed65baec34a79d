"""Omni's talker and vocoder share classes and functions with its thinker, so the patches reach them too."""

import sys

import family_models
import pytest
import torch
from family_models import OMNI

import accel
from accel._models._building import transformers_release
from helpers import assert_close, kernel_calls

TURN, USER, ASSISTANT = 240, 241, 242
SMALL = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
HEADS = {"num_key_value_heads": 1, "head_dim": 32}


def whole_model():
    omni = sys.modules[family_models.model_class(OMNI).__module__]
    thinker = family_models.config(OMNI).to_dict()
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    codes = ["eos_token_id", "nothink_id", "think_bos_id", "think_eos_id", "pad_id", "bos_id"]
    talker = {
        # The last 1024 tokens are special.
        "text_config": {**SMALL, **HEADS, **experts, "shared_expert_intermediate_size": 32, "vocab_size": 1040}
        | family_models.mrope(6, 5, 5),
        "code_predictor_config": SMALL | HEADS | {"vocab_size": 16, "num_code_groups": 3},
        "num_code_groups": 3,
        "thinker_hidden_size": 128,
        "accept_hidden_layer": 1,
        "speaker_id": {"ethan": 30},
        "spatial_merge_size": 2,
        **{f"codec_{name}": 20 + index for index, name in enumerate(codes)},
        **{name: value for name, value in thinker.items() if name.endswith("_token_id") and value},
    }
    vocoder = {"num_key_value_heads": 2, "codebook_size": 16, "num_quantizers": 3, "decoder_dim": 16}
    config = omni.Qwen3OmniMoeConfig(
        thinker_config=thinker,
        talker_config=talker,
        code2wav_config=SMALL | vocoder | {"upsample_rates": (2, 2), "upsampling_ratios": (2,)},
        im_start_token_id=TURN,
        user_token_id=USER,
        assistant_token_id=ASSISTANT,
        **{f"tts_{name}_token_id": 243 + index for index, name in enumerate(["pad", "bos", "eos"])},
    )
    return family_models.randomised(lambda: omni.Qwen3OmniMoeForConditionalGeneration._from_config(config))


@pytest.mark.skipif(transformers_release() in [(5, 0), (5, 3)], reason="stock's talker fails to build or generate")
def test_the_whole_model_says_what_stock_says():
    model, batch = whole_model(), family_models.without_video(family_models.batch(OMNI))
    ids = torch.tensor([[TURN, USER, 10, *batch["input_ids"][0].tolist(), TURN, ASSISTANT, 10]])
    batch |= {name: batch[name][:1] for name in ("input_features", "feature_attention_mask")}
    batch |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch.pop("mm_token_type_ids", None)

    model.talker.config.audio_config = model.thinker.config.audio_config  # which some releases look for there

    def speak():
        torch.manual_seed(0)
        scores = []
        with model.talker.codec_head.register_forward_hook(lambda module, args, output: scores.append(output)):
            lengths = {"thinker_max_new_tokens": 4, "talker_max_new_tokens": 4, "talker_min_new_tokens": 4}
            text, sound = model.generate(**batch, **lengths, talker_do_sample=False)
        return getattr(text, "sequences", text), sound, scores

    stock = speak()
    assert stock[1].std() > 0
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(speak(), stock, 1e-4)
    assert calls["norm_rotary_qk"] == 4 * 2 + 4 * 1, "four steps of the thinker's two layers, and of the talker's one"
