"""Every rank gets whole weights for vLLM, with the adapters merged."""

import pytest
from ranks import jobs

from helpers import assert_close, on_demand

pytest.importorskip("peft", "0.18")  # for adapters on two stacks of experts


@pytest.mark.parametrize("how", ["fsdp", on_demand("fsdp, adapters"), on_demand("ddp")])
def test_ranks_get_one_process_s_weights(ranks, how):
    expected = jobs.weights_for_vllm(None)
    for weights in ranks.run(jobs.weights_for_vllm, how):
        assert_close(weights, expected, 0)
