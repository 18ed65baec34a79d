"""verl's FSDP engine on a GPU, an NPU or their rigs, with its defaults: FlashAttention and packed rows.

verl rewrites transformers' classes for good, so this file needs a process of its own, as `nox -s verl` gives it.
"""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch
from torch import distributed
from trainers import verl_cases
from trainers import verl_sharing_cases as cases

import accel
from helpers import assert_close, fallbacks, kernel_calls
from host_syncs import syncs_in_the_layers
from rigs import flash_attn

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("tensordict"), reason="verl is not installed with what it needs"),
]
LORA = {"lora_rank": 4, "exclude_modules": ".*visual.*"}


@pytest.fixture(scope="module")
def one_rank():
    """A rig has neither NCCL nor HCCL, and one rank has nothing to exchange."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    device_type = getattr(torch.accelerator.current_accelerator(), "type", "cuda")
    distributed.init_process_group(f"{device_type}:fake,cpu:fake", store=FakeStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture
def new_engine(target, one_rank, tmp_path):
    if target.device == "cpu":
        pytest.skip("test_verl_sharing.py has the CPU")
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    def build(model_type, strategy, options):
        # transformers loads a model for FlashAttention on CUDA only if the package is installed.
        override = {"attn_implementation": "sdpa"} if target.backend == "cuda" else {}
        engine = FSDPEngineWithLMHead(
            config.HFModelConfig(
                path=cases.save(tmp_path, model_type), load_tokenizer=False, override_config=override, **options
            ),
            config.FSDPEngineConfig(strategy=strategy, use_torch_compile=False),
            config.FSDPOptimizerConfig(lr=1e-4),
            CheckpointConfig(),
        )
        with mock.patch(f"{FSDPEngineWithLMHead.__module__}.FSDP", verl_cases.Unsynced):
            engine.initialize()
        stack.enter_context(flash_attn.as_the_implementation(engine.module))
        return engine

    with contextlib.ExitStack() as stack:
        yield build


@pytest.mark.parametrize("compact", [False, True], ids=["fused_loss", "compact too"])
@pytest.mark.parametrize(
    ("model_type", "strategy", "options"),
    [("qwen3_vl", "fsdp", {}), ("qwen3_vl", "fsdp2", {}), ("qwen3_vl", "fsdp2", LORA), ("qwen3_vl_moe", "fsdp2", {})],
    ids=["FSDP1", "FSDP2", "LoRA", "MoE"],
)
def test_a_step_is_fused_and_no_layer_syncs(target, new_engine, model_type, strategy, options, compact):
    accel.reset_status()
    accel.patch_all(fused_loss=True, compact=compact)  # as verl's entry point does, before the model is built
    engine = new_engine(model_type, strategy, options)
    batch = cases.group(engine)
    verl_cases.step(engine, batch)  # a kernel's first use reads its results
    with kernel_calls(target.backend) as calls, syncs_in_the_layers() as syncs:
        patched = verl_cases.step(engine, batch)
    status, refused = accel.status(), fallbacks()
    accel.unpatch_all()
    with syncs_in_the_layers() as stock_syncs:
        stock = verl_cases.step(engine, batch)

    assert_close(patched, stock, 5e-2)
    assert stock_syncs
    assert not syncs
    # Outside training, verl's MoE for the NPU gives fp32, which its own norm then rounds.
    assert refused == ({("dtype", "a replaced norm")} if "moe" in model_type and target.backend == "npu" else set())
    assert {"add_rms_norm", "add_layer_norm"} <= calls.keys()
    assert calls["experts"] if "moe" in model_type else any("swiglu" in op for op in calls)
    assert bool(calls["prefix_attention"]) == bool(status.compact.shared_patches) == compact
