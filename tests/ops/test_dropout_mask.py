"""The first-use check of a dropout mask, in a process whose other threads draw too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accel._dispatch import _accuracy, _select
from accel._registry._op import as_tuple
from accel.ops._dropout_mask import dropout_mask
from helpers import can_serve, fallbacks, kernel_calls


@pytest.mark.cuda_ci
@pytest.mark.parametrize("width", [64, 33], ids=["whole vectors", "an odd count"])
def test_another_thread_may_draw_during_the_check(target, monkeypatch, width):
    if not can_serve("dropout_mask", target.device):
        pytest.skip("the backend has no kernel for this op")
    x, drawn = torch.ones(7, width, device=target.device), []

    def by_stock():
        return torch.nn.functional.dropout(x, 0.3) != 0

    def after_each_draw(result):
        with ThreadPoolExecutor(1) as other:
            drawn.append(other.submit(by_stock).result())
        return as_tuple(result)

    for candidate in _select.candidates_for(_select.OPS["dropout_mask"], x.device):
        monkeypatch.setattr(candidate, "passed", set())
    monkeypatch.setattr(_accuracy, "as_tuple", after_each_draw)
    torch.manual_seed(0)
    with kernel_calls(target.backend) as calls:
        drawn.append(dropout_mask(x, 0.3, True))
    assert (calls, fallbacks(), len(drawn)) == ({"dropout_mask": 1}, set(), 5)

    torch.manual_seed(0)
    assert all(torch.equal(mask, by_stock()) for mask in drawn)
