"""Every rank gets whole weights for vLLM, with the adapters merged."""

import pytest
import qwen3_5_models
from ranks import jobs

import accel
from helpers import assert_close, on_demand

pytest.importorskip("peft", "0.18")  # for adapters on two stacks of experts


@pytest.mark.parametrize("how", ["fsdp", on_demand("fsdp, adapters"), on_demand("ddp")])
def test_ranks_get_one_process_s_weights(ranks, how):
    expected = jobs.weights_for_vllm(None)
    for weights in ranks.run(jobs.weights_for_vllm, how):
        assert_close(weights, expected, 0)


@pytest.mark.parametrize("model_type", [on_demand("qwen3_5"), "qwen3_5_moe"])
def test_ranks_get_one_process_s_qwen3_5(ranks, model_type):
    expected = dict(accel.vllm_weights(qwen3_5_models.trained(qwen3_5_models.build(model_type))))
    for weights in ranks.run(qwen3_5_models.weights_under_fsdp2, model_type):
        assert_close(weights, expected, 0)
