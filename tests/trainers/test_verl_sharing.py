"""Under verl's own forwards, the samples of a packed row share their prompt. This runs its engine on two gloo ranks."""

import importlib.util

import pytest
from trainers import verl_sharing_cases as cases

from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("tensordict"), reason="verl is not installed with what it needs"),
]
ULYSSES = {"ulysses_sequence_parallel_size": 2}
FUSED_KERNELS = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
LORA = {"lora_rank": 4, "exclude_modules": ".*visual.*"}


@pytest.fixture
def run(ranks, tmp_path):
    def on_each_rank(model_type="qwen3_vl", **options):
        results = ranks.run(cases.stock_and_compact, cases.save(tmp_path, model_type), **options)
        for found in results:
            assert_close(found["patched"], found["stock"], 1e-4)
        return results

    return on_each_rank


SHARING = {
    "FSDP1": {"engine": {"strategy": "fsdp"}},
    "FSDP2": {},
    "without fused_loss": {"fused_loss": False},
    "padded": {"model": {"use_remove_padding": False}},
    "padded to a bucket": {"engine": {"pad_to_length": True, "pad_to_length_bucket": 64}},
    "LoRA": {"model": LORA},
    "LoRA under FSDP1": {"model": LORA, "engine": {"strategy": "fsdp"}},
    "MoE": {"model_type": "qwen3_vl_moe"},
    "text": {"model_type": "qwen3"},
    "Ulysses": {"engine": ULYSSES},
    "Ulysses under FSDP1": {"engine": ULYSSES | {"strategy": "fsdp"}},
    "Ulysses without fused_loss": {"engine": ULYSSES, "fused_loss": False},
    "Ulysses with a MoE": {"engine": ULYSSES, "model_type": "qwen3_vl_moe"},
    "Ulysses with text": {"engine": ULYSSES, "model_type": "qwen3"},
    "verl's fused kernels": {"model": FUSED_KERNELS, "fused_loss": False},
    "verl's fused kernels with text": {
        "model": FUSED_KERNELS,
        "fused_loss": False,
        "model_type": "llama",  # whose forward verl then replaces for good
        "engine": {"strategy": "fsdp"},
    },
}


@pytest.mark.parametrize("case", SHARING)
def test_a_group_computes_its_prompt_once(run, case):
    if case in ("padded to a bucket", "verl's fused kernels"):
        pytest.importorskip("verl", minversion="0.9")  # 0.8 has no buckets, and its fused kernels fail under FSDP2
    for found in run(**SHARING[case]):
        passes, followers = 2, len(cases.ANSWERS) - 1  # the old log-probs and the update
        assert found["fallbacks"] == set()
        assert found["saved"].shared_tokens == passes * followers * cases.PROMPT_LENGTH
        assert found["saved"].shared_patches * len(cases.ANSWERS) == found["saved"].patches * followers


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3"])
def test_under_ulysses_all_ranks_fall_back_if_one_does(run, model_type):
    hooked, other = run(model_type, engine=ULYSSES, hook_on=0)
    assert hooked["saved"].shared_tokens == other["saved"].shared_tokens == 0
    assert {cause for cause, _ in hooked["fallbacks"]} == {"hooked"}
    assert other["fallbacks"] == {("sharded", "another rank")}


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3"])
@pytest.mark.parametrize("rows", [1, 3])
def test_under_ulysses_the_lengths_are_found_before_the_layers(run, model_type, rows):
    for found in run(model_type, engine=ULYSSES, compact=False, micro_batch_size_per_gpu=rows):
        in_stock, patched = found["searches"]
        assert patched == 0 < in_stock
