"""Qwen3.5 in verl's FSDP engine, which replaces the forwards of its body, its layers and its delta nets."""

import importlib.util

import pytest
import qwen3_5_models
from trainers import verl_qwen3_5_cases
from trainers.verl_cases import SCORED

from accel._models import tiny_inputs
from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(
        not importlib.util.find_spec("tensordict"), reason="verl is not installed with its dependencies"
    ),
]
CASES = {
    "FSDP2": ("qwen3_5", {}),
    "FSDP1": ("qwen3_5", {"engine": {"strategy": "fsdp"}}),
    "padded": ("qwen3_5", {"model": {"use_remove_padding": False}}),
    "LoRA": ("qwen3_5", {"model": {"lora_rank": 4, "exclude_modules": ".*visual.*"}}),
    "bf16": ("qwen3_5", {"engine": {"mixed_precision": None}}),
    "MoE": ("qwen3_5_moe", {}),
}
FUSED = {
    *("zero_centred_rms_norm", "gated_rms_norm", "zero_centred_norm_rotary_qk", "swiglu", "cross_entropy"),
    *("add_layer_norm", "rotary_qk"),  # in the tower
}


def save_checkpoint(folder, model_type):
    qwen3_5_models.build(model_type).save_pretrained(folder)
    processor = tiny_inputs.byte_level_processor(patch_size=4)
    processor.tokenizer.pad_token = "<|endoftext|>"
    processor.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("case", "first"), [*((case, "accel") for case in CASES), ("FSDP2", "verl"), ("MoE", "verl")])
def test_verls_results_from_the_fusions_that_still_apply(ranks, tmp_path, case, first):
    model_type, options = CASES[case]
    checkpoint = save_checkpoint(tmp_path, model_type)
    for found in ranks.run(verl_qwen3_5_cases.verls_and_patched, checkpoint, first, **options):
        assert_close(found["patched"], found["verl's"], 3e-2 if case == "bf16" else 1e-4)
        assert found["rows"] == [SCORED, SCORED]
        assert found["calls"].keys() >= FUSED | ({"experts"} if case == "MoE" else set())
        assert found["replaced"] >= {"compact", "packed_attention", "text_add_norm"}
        assert not found["shared"]
        assert not found["warnings"]  # such as that the delta nets mix the samples, which verl's do not
