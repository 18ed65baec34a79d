"""DeepSpeed fills its buckets in the order in which gradients arrive, so that order must not depend on the batch."""

import pytest
from ranks import ordering
from ranks.jobs import Compact, CompactAdapted

OPTIONS = {"compact": True, "mixed_batches": True, "fused_loss": True}


@pytest.mark.parametrize("kind", [Compact, CompactAdapted])
def test_gradients_arrive_in_one_order(ranks, kind):
    job = kind(("group", "full text", "both media", "padded"), patches=OPTIONS)
    (first, *others), more = ranks.run(ordering.of_each_batch, job)
    assert len(first) == sum(weight.requires_grad for weight in job.model().parameters())
    assert all(order == first for order in [*others, *more])
