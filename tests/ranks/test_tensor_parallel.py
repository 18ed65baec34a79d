"""Under transformers' tensor parallelism, patched equals stock."""

import pytest
from ranks import jobs
from ranks.jobs import Head, Job

from accel import flops
from accel._models._building import transformers_release
from helpers import assert_close

pytestmark = pytest.mark.skipif(transformers_release() < (5, 27), reason="the plans are the newest release's")


def against_stock(ranks, job, folder):
    job.model().save_pretrained(folder)
    stock, patched = (ranks.run(jobs.tensor_parallel, job, folder, patched) for patched in (False, True))
    for ours, theirs in zip(patched, stock, strict=True):
        assert {"lm_head.weight", "model.language_model.layers.0.mlp.up_proj.weight"} <= set(ours.sharded)
        assert_close(ours.results, theirs.results, 1e-4)
        assert not theirs.calls
    assert_close(patched[0].results["loss"], jobs.in_one_process(job).losses[0])
    return patched[0]


@pytest.mark.parametrize("model_type", ["qwen3_vl", pytest.param("qwen3_vl_moe", marks=pytest.mark.on_demand)])
def test_patched_equals_stock(ranks, tmp_path, model_type):
    patched = against_stock(ranks, Job(("image video",), model_type, patches={}), tmp_path)
    assert {"rms_norm", "add_rms_norm", "swiglu", "rotary_qk", "add_layer_norm"} <= patched.calls.keys()
    if model_type == "qwen3_vl":  # whose plan sums these norms' gradients in a hook, which a fusion would skip
        assert ("hooked", "Qwen3VLTextRMSNorm") in patched.fallbacks


@pytest.mark.on_demand
@pytest.mark.parametrize("logprobs", [False, True], ids=["fused loss", "log-probs"])
def test_a_split_head_builds_the_logits_and_says_so(ranks, tmp_path, logprobs):
    patched = against_stock(ranks, Head(("image video",), logprobs=logprobs), tmp_path)
    assert patched.calls["cross_entropy"] == 1
    assert patched.loss_fallbacks == {("hooked", "Linear")}


@pytest.mark.on_demand
def test_vllm_weights_refuses_the_shards(ranks, tmp_path):
    Job(("image video",)).model().save_pretrained(tmp_path)
    for error in ranks.run(jobs.weights_for_vllm_when_split, tmp_path):
        assert error == "vllm_weights: the model is split by tensor parallelism"


@pytest.mark.on_demand
def test_mfu_counts_the_ranks_one_batch_once(ranks, tmp_path):
    model = Job(("image video",)).model()
    model.save_pretrained(tmp_path)
    for log in ranks.run(jobs.log_when_split, tmp_path):
        assert log["tokens_per_second"] == 8
        assert log["mfu"] == pytest.approx(flops.count(model.config, [8]).total / 2e12)
    ranks.stop()  # accelerate keeps its state for the life of a process
