"""Qwen3.5 with no two sizes alike, and with two layers of each kind, so that a mix-up shows."""

import family_models
from ranks import jobs

import accel
import rollout

MODEL_TYPES = ["qwen3_5", "qwen3_5_moe"]
_ADAPTED = ("q_proj", "o_proj", "qkv", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
_TEXT = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
}


def build(model_type, attention="eager", **text):
    config = family_models.config(model_type)
    config.text_config.update(_TEXT | text)
    config.text_config.rope_parameters |= {"mrope_interleaved": True, "rope_theta": 100.0}
    kind = family_models.model_class(model_type)
    model = family_models.randomised(lambda: kind._from_config(config, attn_implementation=attention))
    for layer in model.get_decoder().layers[::2]:
        layer.linear_attn.conv1d.weight.data.mul_(30)  # so that what a delta net carries along shows
    return model


def trained(model):
    """With adapters on the delta nets too."""
    return rollout.trained(model, experts="moe" in model.config.model_type, adapted=_ADAPTED)


def weights_under_fsdp2(model_type):
    """For a rank to run."""
    model = jobs.distribute(trained(build(model_type)), "fsdp")
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    return dict(accel.vllm_weights(model))
