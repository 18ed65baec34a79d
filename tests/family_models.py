"""A tiny model with random weights, and a batch for it, for each family in accel._models._families.

`tiny_model.train` and `tiny_model.train_and_generate` run any of them.
"""

import copy
import importlib
import importlib.util

import pytest
import torch

from accel._models import tiny_model
from accel._models._building import new_config, transformers_release
from accel._models._families import BY_TYPE
from accel._models.tiny_model import END, IMAGE, PAD, START, STOP, VIDEO
from accel._registry._discovery import registry
from accel._registry._hooks import Groundwork
from accel.benchmarks.runner.counter import counting
from accel.patches.transformers.generate.guards import decoder_of

AUDIO_START, AUDIO, AUDIO_END = 253, 254, 255
OMNI = "qwen3_omni_moe"
on_demand_on_rigs = pytest.mark.skipif("config.option.rig and not config.option.on_demand", reason="rigs are slow")

_TEXT = {
    "vocab_size": VIDEO + 1,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": STOP,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_FIRST_LAYER_DENSE = {"mlp_only_layers": [0]}
_DELTA_NET_THEN_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_BLOCKS = {"depth": 2, "num_heads": 2, "patch_size": 4}
_TOWER = _BLOCKS | {"hidden_size": 144, "intermediate_size": 96, "out_hidden_size": 128}
_LEARNT_POSITIONS = {"num_position_embeddings": 16}
_AUDIO = {
    "num_mel_bins": 16,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "d_model": 128,
    "output_dim": 128,
    "downsample_hidden_size": 4,
}


def mrope(*sections, **more):
    rope = {"rope_type": "default", "mrope_section": list(sections), **more}
    return {"rope_scaling": rope} if transformers_release() < (5, 0) else {"rope_parameters": rope}


# By model type: where its text model differs from _TEXT, and its vision tower. The family's row decides the rest.
_QWEN3_5_TEXT = _DELTA_NET_THEN_ATTENTION | mrope(11, 11, 10, partial_rotary_factor=0.25)
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 64, "budget": 8, "compress_ratio": 2}
_QWEN4_TEXT = _QWEN3_5_TEXT | {"hc_count": 2, "hc_lowrank": 16}
_QWEN4_TEXT |= {f"indexer_{name}": size for name, size in _INDEXER.items()}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
_TEXT_SIZES = {
    "qwen3_moe": _FIRST_LAYER_DENSE,
    "qwen2_vl": mrope(8, 12, 12),
    "qwen2_5_vl": mrope(8, 12, 12),
    "qwen3_5": _QWEN3_5_TEXT,
    "qwen3_5_moe": _QWEN3_5_TEXT | _SHARED_EXPERT,
    "qwen4": _QWEN4_TEXT,
    "qwen4_moe": _QWEN4_TEXT | _SHARED_EXPERT | {"output_gate_type": "sigmoid"},
    "qwen4_exp": _QWEN4_TEXT | _SHARED_EXPERT,
    OMNI: _FIRST_LAYER_DENSE | mrope(12, 10, 10),
}
_VISION_SIZES = {
    "qwen2_vl": _BLOCKS | {"embed_dim": 160, "mlp_ratio": 1, "hidden_size": 128},
    # The first block has windows of 4 by 4 patches, and the second sees whole images.
    "qwen2_5_vl": _TOWER | {"hidden_size": 160, "window_size": 16, "fullatt_block_indexes": [1]},
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"], _TOWER | _LEARNT_POSITIONS),
    OMNI: _TOWER | _LEARNT_POSITIONS | {"deepstack_visual_indexes": [0]},
}


def _settings(family):
    text = _TEXT | (_EXPERTS if family.moe else {}) | _TEXT_SIZES.get(family.model_type, {})
    if not family.vision:
        return copy.deepcopy(text)
    vision = _VISION_SIZES[family.model_type]
    settings = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False, **_TOKENS}
    if family.audio:
        settings |= {
            "audio_config": _AUDIO,
            "audio_start_token_id": AUDIO_START,
            "audio_token_id": AUDIO,
            "position_id_per_seconds": 13,
        }
    return copy.deepcopy(settings)  # config classes write to the dicts that they are given


def patch_names():
    patches = (patch for patch in registry().patches if not isinstance(patch, Groundwork))
    return {patch.name for patch in patches if patch.module.startswith("transformers.models.")}


def model_class(model_type):
    """Skips the test on a release that lacks the family. For Omni, this is the thinker."""
    if not importlib.util.find_spec(f"transformers.models.{model_type}"):
        pytest.skip(f"this release has no {model_type}")
    family = BY_TYPE[model_type]
    return getattr(importlib.import_module(family.module), family.head)


def config(model_type):
    family = BY_TYPE[model_type]
    if family.commands:
        return new_config(tiny_model.describe(model_type))
    return model_class(model_type).config_class(**_settings(family))


def build(model_type, attention="sdpa"):
    """In fp32 on the CPU, and the same every time."""
    return randomised(lambda: model_class(model_type)._from_config(config(model_type), attn_implementation=attention))


def with_long_memory():
    """Qwen3.5 with a strong convolution, so that what its delta net carries along shows."""
    model = build("qwen3_5")
    model.get_decoder().layers[0].linear_attn.conv1d.weight.data.mul_(30)
    return model


def randomised(new_model):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = new_model()
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # stock's may forget at once, which leaves only noise in its gradient
                parameter.uniform_(-5, -4)
            elif parameter.dim() == 1:  # ones and zeros would hide a kernel that ignores them
                parameter += torch.empty_like(parameter).uniform_(-0.5, 0.5) * (0.1 if name.endswith("bias") else 1)
            elif ".experts." in name or name.endswith("gate.weight"):  # which some releases leave unset, or zero
                parameter.normal_(std=0.02)
    return model.eval()


def attention_layers(model):
    return sum(hasattr(layer, "self_attn") for layer in decoder_of(model).layers)


def batch(model_type, device="cpu"):
    """Two rows, one of them left-padded, with each medium that the family takes."""
    family, inputs = BY_TYPE[model_type], tiny_model.batch()
    if not family.vision:
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    elif not family.video_timestamps:
        inputs |= _with_one_run_of_video(inputs, audio=family.audio)
    if model_type == OMNI and transformers_release() < (5, 1):  # stock fails on images and videos together
        inputs = without_video(inputs)
    if family.audio:
        inputs.pop("mm_token_type_ids", None)
        inputs |= {
            "input_features": torch.randn(2, 16, 24, generator=torch.Generator().manual_seed(1)),
            "feature_attention_mask": (torch.arange(24) < torch.tensor([[13], [24]])).long(),
        }
        if "video_grid_thw" in inputs:
            inputs["video_second_per_grid"] = torch.tensor([0.5])
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _with_one_run_of_video(inputs, audio):
    """For a family that puts no timestamps between a video's frames."""
    first, second = inputs["input_ids"][0].tolist(), [7, START, *[VIDEO] * 4, END, 9, 10]
    if audio:
        first, second = [*first, AUDIO_START, *[AUDIO] * 2, AUDIO_END, 12], [*second, AUDIO_START, *[AUDIO] * 3]
        second += [AUDIO_END, 12]
    ids = torch.tensor([first, [PAD] * (len(first) - len(second)) + second])
    changed = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "video_grid_thw": torch.tensor([[2, 2, 4]])}
    return changed | tiny_model.token_types(ids, IMAGE, VIDEO)


def without_video(inputs):
    ids = inputs["input_ids"]
    ids = ids.masked_fill((ids == VIDEO) | ((ids == START) & (ids.roll(-1, 1) == VIDEO)), 13)
    kept = {name: tensor for name, tensor in inputs.items() if "video" not in name}
    return kept | {"input_ids": ids} | tiny_model.token_types(ids, IMAGE, VIDEO)


def host_syncs(model, inputs):
    """Those of one forward, counted in bf16, which is all that PyTorch's grouped matmul can be counted in."""
    model = copy.deepcopy(model).bfloat16().eval()
    inputs = {name: tensor.bfloat16() if name == "input_features" else tensor for name, tensor in inputs.items()}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])  # old releases make masks under vmap, uncountably
    with torch.no_grad():
        model(**inputs)  # a kernel's first use reads its results
        with counting(model) as totals:
            model(**inputs)
    return totals["host_syncs"]
