"""`all_reduce_gradients` in one process. tests/ranks holds it to DDP."""

import pytest
import torch
from ranks.launcher import LOOPBACK
from torch import distributed, nn

from accel._models._building import new_model
from accel._models._released import RELEASED
from accel.parallel import _gradients, all_reduce_gradients


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_on_each_device(target, one_rank, monkeypatch):
    """The other rank has gradients of 4 for all but the last parameter."""
    weights = [nn.Parameter(torch.zeros(2, 3, device=target.device).T) for _ in range(3)]
    own = torch.arange(6.0).view(3, 2)
    weights[0].grad = own.clone().to(target.device)
    theirs = torch.tensor([4.0] * 12 + [0] * 6 + [1, 1, 0], device=target.device)
    monkeypatch.setattr(distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(distributed, "all_reduce", lambda flat, group: flat.add_(theirs / 2))
    all_reduce_gradients(weights)
    assert torch.equal(weights[0].grad.cpu(), own / 2 + 2)
    assert torch.equal(weights[1].grad.cpu(), torch.full((3, 2), 2.0))
    assert weights[1].grad.stride() == weights[1].stride()  # which a fused optimizer needs
    assert weights[2].grad is None


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this release has no such gradients")
@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
def test_gradients_wider_than_their_parameters_are_not_rounded(one_rank, grad_dtype):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    weight.grad_dtype = grad_dtype
    weight.grad = torch.tensor([1 + 2**-20])
    all_reduce_gradients(weight)
    assert weight.grad.item() == 1 + 2**-20


@pytest.mark.on_demand
def test_the_collectives_for_the_tower_of_8b():
    with torch.device("meta"):
        parameters = list(new_model(RELEASED["Qwen3-VL-8B"]).model.visual.bfloat16().parameters())
    buckets = _gradients._buckets(parameters)
    assert (len(parameters), len(buckets)) == (351, 5)
    assert max(sum(each.nbytes for each in bucket) for bucket in buckets) <= 256 << 20


def test_it_names_the_mistake():
    layer, table = nn.Linear(2, 2), nn.Embedding(2, 2, sparse=True)
    table(torch.tensor(0)).sum().backward()
    for parameters, error, message in [
        (layer, TypeError, r"pass module.parameters\(\)"),
        (set(layer.parameters()), TypeError, "the same order on each rank"),
        (layer.named_parameters(), TypeError, "was given a tuple"),
        (table.parameters(), TypeError, "sparse"),
        (iter([]), ValueError, "An iterator is empty after its first use"),
        (layer.parameters(), RuntimeError, "call torch.distributed.init_process_group first"),
    ]:
        with pytest.raises(error, match=message):
            all_reduce_gradients(parameters)
