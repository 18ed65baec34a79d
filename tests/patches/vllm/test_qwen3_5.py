"""Qwen3.5 in the real engine. It has Qwen3-VL's tower, and text layers of its own."""

import pytest
import qwen3_5_models
import safetensors.torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
import rollout
from accel._models import tiny_inputs
from helpers import fallbacks, kernel_calls, on_demand

pytestmark = pytest.mark.rig("vllm")
COMPILED = {"mode": 3, "backend": "eager", "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}


def processor():
    return tiny_inputs.byte_level_processor(patch_size=4)


def save_checkpoint(folder, model):
    model.save_pretrained(folder)  # which may give each expert its own tensors
    safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors", {"format": "pt"})
    processor().save_pretrained(folder)
    return str(folder)


@pytest.mark.on_demand
def test_a_compiled_text_model_beside_the_fused_tower(tmp_path):
    model = qwen3_5_models.build("qwen3_5")
    accel.patch_all(strict=True)
    compiled = {"enforce_eager": False, "compilation_config": COMPILED}
    with rollout.in_this_process(save_checkpoint(tmp_path, model), **compiled) as llm, kernel_calls("cpu") as calls:
        answers = rollout.from_vllm(llm)
    accel.unpatch_all()
    rollout.assert_same(answers, rollout.from_model(model, processor()))
    assert calls["add_layer_norm"] >= 4


@pytest.fixture(scope="module", params=[on_demand("qwen3_5"), "qwen3_5_moe"])
def llm(request, tmp_path_factory):
    model = qwen3_5_models.build(request.param)
    accel.patch_all(strict=True)
    with rollout.in_this_process(save_checkpoint(tmp_path_factory.mktemp("tiny"), model)) as llm:
        llm.model_type, llm.left_when_built = request.param, fallbacks()
        accel.unpatch_all()
        llm.stock = rollout.from_vllm(llm)
        rollout.assert_same(llm.stock, rollout.from_model(model, processor()))
        yield llm


class Gathers(TorchDispatchMode):
    def __init__(self, table):
        super().__init__()
        self.table, self.count = table, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ == "index.Tensor" and args[0] is self.table
        return func(*args, **kwargs or {})


def test_stocks_answers_from_the_fused_tower_and_one_table_for_each_step(llm):
    (text,), steps = llm.apply_model(lambda model: model.language_model.model), []
    gathers = Gathers(text.layers[1].self_attn.rotary_emb.cos_sin_cache)

    def begin(*_):
        steps.append(gathers.__enter__())

    accel.patch_all(strict=True)
    with (
        text.layers[0].register_forward_pre_hook(begin),
        text.layers[-1].register_forward_hook(lambda *_: gathers.__exit__(None, None, None)),
        kernel_calls("cpu") as calls,
    ):
        rollout.assert_same(rollout.from_vllm(llm), llm.stock)
    assert gathers.count == len(steps) > rollout.STEPS  # prefill took several
    assert calls["add_layer_norm"] == calls["rotary_qk"] >= 4  # in both blocks, for the images and for the video
    assert calls["rotary_mul"] == 2 * 2 * len(steps)  # q and k, in two layers
    assert calls["swiglu"] >= 4 * len(steps)  # in the MoE, the shared expert's
    assert not fallbacks("vllm_vision")


def test_the_status_lists_the_norms_that_stay_vllms(llm):
    assert llm.left_when_built >= {("unsupported", "vllm's GemmaRMSNorm"), ("unsupported", "vllm's RMSNormGated")}


def test_pushed_weights_give_the_trained_models_log_probs(llm):
    model, requests = qwen3_5_models.trained(qwen3_5_models.build(llm.model_type)), rollout.REQUESTS[:1]
    expected = rollout.from_model(model, processor(), requests)
    assert expected[0][0] != pytest.approx(llm.stock[0][0], abs=0.01)
    accel.patch_all(strict=True)
    try:
        rollout.push(llm, model)
        rollout.assert_same(rollout.from_vllm(llm, requests), expected)
    finally:
        rollout.push(llm, qwen3_5_models.build(llm.model_type))
