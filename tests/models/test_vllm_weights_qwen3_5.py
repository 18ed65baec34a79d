"""`vllm_weights` for Qwen3.5, whose result the engine takes in tests/patches/vllm/test_qwen3_5.py."""

import copy

import pytest
import qwen3_5_models

import accel
from helpers import assert_close
from lora_models import adapted


@pytest.mark.parametrize("width", [48, 64, 128], ids=["oblong", "square gate and up", "square down"])
def test_the_experts_stay_stacked_as_the_model_holds_them(width):
    model = qwen3_5_models.build("qwen3_5_moe", moe_intermediate_size=width)
    assert_close(dict(accel.vllm_weights(model)), model.state_dict(), 0)


@pytest.mark.parametrize("model_type", qwen3_5_models.MODEL_TYPES)
def test_adapters_on_the_delta_nets_are_merged(model_type):
    model = qwen3_5_models.trained(qwen3_5_models.build(model_type))
    assert_close(dict(accel.vllm_weights(model)), copy.deepcopy(model).merge_and_unload().state_dict(), 0)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_an_adapter_on_the_convolution_is_refused_before_the_first_tensor():
    model = qwen3_5_models.build("qwen3_5")
    channels = model.get_decoder().layers[0].linear_attn.conv1d.groups
    with pytest.raises(ValueError, match="conv1d is a grouped convolution"):
        accel.vllm_weights(adapted(model, target_modules=["conv1d"], r=channels))
