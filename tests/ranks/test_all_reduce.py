"""`all_reduce_gradients` gives DDP's gradients, in a few collectives."""

import pytest
import torch
from ranks import jobs, reducing

from helpers import assert_close, on_demand

ALL = ["a", "b", "c", "tied", "frozen", "strided", "bf16", "fp16"]
USES = {
    "all on both": [(ALL, ALL)],
    "some on one rank, and one on neither": [(["a", "strided", "bf16"], ["a", "b", "fp16"])],
    "none on one rank": [([], ALL)],
    "accumulated": [(["b"], ["bf16"]), (["a", "tied"], ["a"])],
}


# There are 14 trained parameters in three dtypes. Those in fp32 fill three buckets of 600 bytes.
@pytest.mark.parametrize(("bucket_bytes", "collectives"), [(1 << 20, 3), (600, 5), (1, 14)])
@pytest.mark.parametrize("uses", USES.values(), ids=list(USES))
def test_gradients_are_ddp_s(ranks, uses, bucket_bytes, collectives):
    first, second = ranks.run(reducing.beside_ddp, uses, bucket_bytes)
    for rank in (first, second):
        torch.testing.assert_close(rank.gradients, rank.expected, rtol=0, atol=0, check_stride=True)
        assert rank.in_place
    assert first.collectives == second.collectives
    assert [name for name, _ in first.collectives] == ["c10d::allreduce_"] * collectives


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (("image video", "text"), {}),
        on_demand(("image video", "image"), {"checkpointing": False}),
        on_demand(("text", "image"), {"patches": {"mixed_batches": True}}),
    ],
    ids=str,
)
def test_a_tower_that_fsdp_leaves_out(ranks, contents, options):
    job = jobs.Job(contents, **{"patches": {}, **options})
    expected = jobs.in_one_process(job).gradients
    for rank, batch in zip(ranks.run(reducing.with_the_tower_left_out, job), contents, strict=True):
        assert_close(rank.gradients, expected, 1e-4)
        assert rank.had_gradients == (batch != "text" or "mixed_batches" in job.patches)
        assert len(rank.collectives) == 1


def test_a_sum_beyond_fp16_still_has_its_average(ranks):
    assert ranks.run(reducing.average_of, [49152, 57344], torch.float16) == [53248] * 2


def test_an_overflow_reaches_every_rank(ranks):
    """So a loss scaler skips the step on each."""
    assert ranks.run(reducing.average_of, [1, torch.inf]) == [torch.inf] * 2


def test_only_the_group_takes_part(ranks):
    outside = "rank 0 is not in the group that it gave to all_reduce_gradients"
    assert ranks.run(reducing.average_of, [1, 3], members=[1]) == [outside, 3]
    assert ranks.run(reducing.average_of, [1, 3], members=[0, 1]) == [2, 2]


def test_sharded_parameters_are_refused(ranks):
    assert all("FSDP already reduces the gradients" in error for error in ranks.run(reducing.of_sharded_parameters))
