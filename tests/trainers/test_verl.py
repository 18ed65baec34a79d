"""verl's FSDP engine on gloo ranks, its entry point, and the recipe. `nox -s verl` runs them."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ranks.launcher import LOOPBACK
from trainers import verl_cases
from trainers.verl_cases import ANSWERS, SCORED

from documented_runs import SCRIPTS, assert_same_logs, save_checkpoint, take_results
from helpers import TESTS, assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(
        not importlib.util.find_spec("tensordict"), reason="verl is not installed with its dependencies"
    ),
]
FSDP1 = {"engine": {"strategy": "fsdp"}}
LORA = {"model": {"lora_rank": 4, "exclude_modules": ".*visual.*"}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(ranks, checkpoint):
    """Scores a group and takes a step's gradients, stock and patched, and compares them."""

    def on_each_rank(tolerance=1e-4, checkpoint=checkpoint, **options):
        results = ranks.run(verl_cases.stock_and_patched, checkpoint, **options)
        for found in results:
            assert_close(found["patched"], found["stock"], tolerance)
        return results

    return on_each_rank


SERVED = {
    "FSDP2": {},
    "FSDP1": FSDP1,
    "padded": {"model": {"use_remove_padding": False}},
    "padded to a bucket": {"engine": {"pad_to_length": True, "pad_to_length_bucket": 64}},
    "LoRA": LORA,
    "LoRA under FSDP1": LORA | FSDP1,
    "entropy and a temperature": {"calculate_entropy": True, "temperature": 0.7},
    "the same temperature in each row": {"temperature": [0.7] * 3},
    "SFT": {"loss": "sft"},
    "flash-attn's cross entropy": {"meddle": verl_cases.with_flash_attn},
    "bf16": {"engine": {"mixed_precision": None}, "temperature": 0.7, "tolerance": 3e-2},
    "bf16 under FSDP1": {"engine": {"mixed_precision": None, "strategy": "fsdp"}, "tolerance": 3e-2},
}


@pytest.mark.parametrize("case", SERVED)
def test_only_the_responses_go_through_the_head(run, case):
    if case == "padded to a bucket":
        pytest.importorskip("verl", minversion="0.9")
    for found in run(**SERVED[case]):
        assert found["rows"] == [SCORED, SCORED]
        assert min(found["stock's rows"]) > 5 * SCORED
        assert {"cross_entropy", "rms_norm", "add_layer_norm"} <= found["calls"].keys()


def test_moe(run, tmp_path):
    for found in run(checkpoint=save_checkpoint(tmp_path, "qwen3_vl_moe")):
        assert found["rows"] == [SCORED, SCORED]


@pytest.mark.parametrize("options", [{}, FSDP1], ids=["FSDP2", "FSDP1"])
def test_chunks_are_built_again_in_the_backward(run, options):
    for found in run(in_chunks=True, calculate_entropy=True, **options):
        assert found["rows"] == [10, SCORED - 10] * 3


def test_micro_batches(run):
    for found in run(micro_batch_size_per_gpu=1):
        assert found["rows"] == [len(answer) for answer in ANSWERS] * 2


@pytest.mark.parametrize("options", [{"loss": "own"}, {"return_model_output": True}], ids=str)
def test_an_unknown_reader_gets_every_token(run, options):
    for found in run(**options):
        assert found["rows"][-1] == found["stock's rows"][-1]
        assert found["fallbacks"] == {("unsupported", "the caller")}


def test_the_prompts_are_nan(ranks, checkpoint):
    for places in ranks.run(verl_cases.places_with_a_value, checkpoint):
        assert places == [list(range(-len(answer) - 1, -1)) for answer in ANSWERS]


LEFT_TO_VERL = {
    ("unsupported", "the sequences"): {"temperature": [0.5, 1.0, 2.0]},
    ("unsupported", "calculate_sum_pi_squared"): {"calculate_sum_pi_squared": True},
    ("replaced", "logprobs_from_logits"): {"meddle": verl_cases.with_other_logprobs},
    ("replaced", "prepare_model_inputs"): {"meddle": verl_cases.with_other_inputs},
    ("unsupported", "use_fused_kernels"): {
        "model": {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    },
}


@pytest.mark.parametrize("fallback", LEFT_TO_VERL, ids=" ".join)
def test_what_is_left_to_verl(run, fallback):
    if "use_fused_kernels" in fallback:
        pytest.importorskip("verl", minversion="0.9")  # those of 0.8 fail under FSDP2, without accel too
    for found in run(**LEFT_TO_VERL[fallback]):
        assert found["rows"] == []
        assert found["fallbacks"] == {fallback}


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_ulysses_where_a_rank_has_no_response(run, strategy):
    """SDPA stays within a rank's slice, on both sides: only flash attention exchanges the heads."""
    engine = {"strategy": strategy, "ulysses_sequence_parallel_size": 2}
    first, second = run(engine=engine, micro_batch_size_per_gpu=1, calculate_entropy=True)
    assert first["rows"] == [0] * 6
    assert second["rows"] == [len(answer) for answer in ANSWERS] * 2


def train(folder, **variables):
    """The script never asks for a patch."""
    variables |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "HF_HUB_OFFLINE": "1"}
    if "ACCEL_OPTIONS" in variables and importlib.metadata.version("verl").startswith("0.8."):
        variables["VERL_USE_EXTERNAL_MODULES"] = "accel.auto"  # it loads no entry points
    command = [sys.executable, SCRIPTS / "with_verl.py"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def test_the_recipe(tmp_path):
    from hydra import compose, initialize_config_dir

    (override,) = shlex.split(re.search(r"\+ray_kwargs\S+", (TESTS.parent / "docs/guides/verl.md").read_text())[0])
    configs = Path(importlib.util.find_spec("verl").origin).parent / "trainer/config"
    with initialize_config_dir(str(configs), version_base=None):
        for_the_workers = compose("ppo_trainer", [override]).ray_kwargs.ray_init.runtime_env.env_vars

    save_checkpoint(tmp_path / "model")
    results = []
    for variables in ({}, for_the_workers):
        done = train(tmp_path, **variables)
        assert done.returncode == 0, done.stderr[-4000:]
        results.append(take_results(tmp_path)["GRPO"])
    stock, patched = results
    assert_same_logs(patched["logs"], stock["logs"])
    assert stock["counts"].keys() == {"scored"}
    assert patched["counts"]["accel's rows"] == patched["counts"]["scored"]
    assert {"rms_norm", "add_layer_norm", "cross_entropy", "tokens saved"} <= patched["counts"].keys()


def test_a_misspelt_option_stops_verl(tmp_path):
    done = train(tmp_path, ACCEL_OPTIONS="fused_los")
    assert done.returncode == 1
    assert "'fused_los' in ACCEL_OPTIONS" in done.stderr.splitlines()[-1]
