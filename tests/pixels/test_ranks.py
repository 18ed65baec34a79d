"""`share_vision` cuts the bytes by rows, and FSDP2 passes them on."""

import dataclasses

import pytest
from pixels.on_ranks import SharedPixels
from ranks import jobs
from ranks.samples import skip_if_stock_fails

from helpers import assert_close

pytestmark = pytest.mark.on_demand


@pytest.mark.parametrize(
    ("contents", "how", "mixed_batches"),
    [
        ("image image image video", "fsdp", True),
        ("image image image video", "fsdp, small units", False),
        ("image", "ddp", True),  # which leaves a rank with no rows
    ],
)
def test_the_group_gets_one_process_s_gradients(ranks, contents, how, mixed_batches):
    skip_if_stock_fails("qwen3_vl", contents)
    job = SharedPixels((contents,), patches={"uint8_pixels": True, "mixed_batches": mixed_batches})
    expected = jobs.in_one_process(dataclasses.replace(job, as_bytes=False))
    for rank, loss in zip(ranks.run(jobs.train, job, how), expected.losses, strict=True):
        assert_close(rank.loss, loss)
        assert_close(rank.gradients, expected.gradients, 1e-4)
