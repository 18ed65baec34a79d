"""A habit for each of PEFT's tuners and of LoRA's variants, from the installed release's own list."""

import dataclasses
from functools import partial

import pytest
import torch
from crossing.habits import HABITS, Habit
from crossing.scene import JOBS

try:
    import peft
except ImportError:
    peft = None

# What a tuner needs beyond its targets, to fit the tiny models.
_SETTINGS = {
    "ADALORA": {"total_step": 10},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "POLY": {"task_type": "CAUSAL_LM"},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 2, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "C3A": {"block_size": 16},
    "VBLORA": {"vector_length": 16},
    "FOURIERFT": {"n_frequency": 16},
    "WAVEFT": {"n_frequency": 16},
    "LN_TUNING": {"target_modules": ["post_attention_layernorm", "q_norm"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 2]},
}
_VARIANTS = {
    "dropout": {"lora_dropout": 0.3},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True},
    "all-linear": {"target_modules": "all-linear"},
    "head": {"target_modules": ["lm_head", "embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "activated": {"alora_invocation_tokens": [3, 4], "task_type": "CAUSAL_LM"},
    "velora": {"velora_config": {}},
    "monteclora": {"monteclora_config": {}},
    "kasa": {"kasa_config": {}},
}


def _config(scene, kind, settings):
    fields = {field.name for field in dataclasses.fields(kind)}
    if not settings.keys() <= fields:
        pytest.skip("this release of PEFT lacks it")
    mixer = "linear_attn.in_proj_qkv" if scene.family.recurrent else "self_attn.q_proj"
    sizes = {"token_dim": 128, "num_layers": 2, "num_attention_heads": scene.text.config.num_key_value_heads}
    usual = {"target_modules": [mixer, "v_proj", "o_proj", "down_proj"]}
    if "num_virtual_tokens" in fields:
        usual = sizes | {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM", "encoder_hidden_size": 8}
    return kind(**{name: value for name, value in usual.items() if name in fields} | settings)


def _tune(kind, settings, scene):
    torch.manual_seed(0)
    if issubclass(kind, peft.PromptLearningConfig):  # which PEFT does not combine with images
        scene.fill_the_batch(with_images=False)
    if kind in (peft.PolyConfig, peft.MultitaskPromptTuningConfig):
        scene.arguments["task_ids"] = torch.zeros(3, dtype=torch.int64, device=scene.device)
    scene.model = peft.get_peft_model(scene.base, _config(scene, kind, settings)).train(scene.base.training)
    for parameter in scene.model.parameters():  # most start as the identity
        if parameter.requires_grad and parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn(parameter.shape).to(parameter)


def _switch_adapters(scene):
    _tune(peft.LoraConfig, {}, scene)
    scene.model.add_adapter("other", _config(scene, peft.LoraConfig, {"init_lora_weights": False}))
    lora = scene.model.base_model
    change = scene.random.choice([partial(lora.set_adapter, "other"), lora.merge_adapter])
    scene.calls += [change, scene.call]


def _change_during_a_call(scene):
    def change():
        layer = scene.pick(peft.tuners.lora.Linear)
        layer.lora_B.default.weight.data.mul_(3)
        layer.scale_layer(scene.random.choice([1, 2]))

    _tune(peft.LoraConfig, {"target_modules": "all-linear"}, scene)
    scene.at_some_token(change)


if peft:
    for name, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items():
        jobs = tuple(job for job in JOBS if job != "log-probs" or not issubclass(kind, peft.PromptLearningConfig))
        set_up = partial(_tune, kind, _SETTINGS.get(name.value, {}))
        HABITS[f"tuner {name.value}"] = Habit(set_up, jobs, without="fused_loss" if name.value == "CPT" else "")
    for name, settings in _VARIANTS.items():
        set_up = partial(_tune, peft.LoraConfig, settings)
        HABITS[f"LoRA {name}"] = Habit(set_up, JOBS, without="compact" if name == "dropout" else "")
    HABITS["LoRA switched between calls"] = Habit(_switch_adapters, ("score", "greedy"))
    HABITS["LoRA changed during a call"] = Habit(_change_during_a_call, ("greedy",))
