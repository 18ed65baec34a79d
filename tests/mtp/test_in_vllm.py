"""vLLM loads the head that accel saves, and takes weights that include it."""

import pytest
import torch
from mtp_models import load, release, saved

import accel
import rollout
from accel._models import tiny_inputs

pytestmark = [pytest.mark.rig("vllm"), pytest.mark.on_demand]


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_the_engine_s_drafter_gets_the_saved_and_the_synced_head(tmp_path, model_type):
    if rollout.is_vllm_0_23():
        pytest.skip("its transformers, 5.5.4, saves the vision encoder under names that vLLM does not load")
    release(tmp_path / "source", model_type)
    accel.patch_all(strict=True)
    model, folder = load(tmp_path / "source"), tmp_path / "saved"
    accel.speculation.train_mtp(model, new=True)
    model.save_pretrained(folder)
    tiny_inputs.byte_level_processor(patch_size=4).save_pretrained(folder)
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    with rollout.in_this_process(str(folder), **drafting) as llm:
        (drafter,) = llm.collective_rpc("get_draft_model")
        assert torch.equal(drafter.model.fc.weight, saved(folder)["mtp.fc.weight"])
        rollout.push(llm, model)  # whose loader passes over the head
        model.mtp.fc.weight.data += 1
        loaded = drafter.load_weights(accel.vllm_weights(model))
        assert loaded == dict(drafter.named_parameters()).keys()
        assert torch.equal(drafter.model.fc.weight, model.mtp.fc.weight)
