"""What the ranks do with `all_reduce_gradients`."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import jobs
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import accel
from accel.parallel import _gradients, all_reduce_gradients


class Branches(nn.Module):
    """Layers of several dtypes and layouts, of which a call uses those that it names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("a", "b", "c", "tied", "frozen", "strided")})
        self.layers.update({"bf16": nn.Linear(8, 8).bfloat16(), "fp16": nn.Linear(8, 8).half()})
        self.layers.tied.weight = self.layers.a.weight
        self.layers.frozen.requires_grad_(False)
        self.layers.strided.weight = nn.Parameter(torch.randn(8, 8).T)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, names):
        layers = [self.layers[name] for name in names]
        return self.scale * sum((layer(x.to(layer.weight.dtype)).square().sum() for layer in layers), torch.zeros(()))


def beside_ddp(uses, bucket_bytes):
    """`uses` has, for each micro-batch, the layers that each rank calls."""
    ours, rank = Branches(), distributed.get_rank()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(ours), find_unused_parameters=True)
    generator = torch.Generator().manual_seed(rank)
    *earlier, last = [(torch.randn(4, 8, generator=generator), names[rank]) for names in uses]
    with ddp.no_sync():
        for batch in earlier:
            ddp(*batch).backward()
    ddp(*last).backward()
    for batch in (*earlier, last):
        ours(*batch).backward()
    before = [parameter.grad for parameter in ours.parameters()]
    with mock.patch.object(_gradients, "BUCKET_BYTES", bucket_bytes), jobs.collectives() as started:
        all_reduce_gradients(parameter for _, parameter in ours.named_parameters(remove_duplicate=False))
    return SimpleNamespace(
        gradients={name: parameter.grad for name, parameter in ours.named_parameters()},
        expected={name: parameter.grad for name, parameter in ddp.module.named_parameters()},
        in_place=all(old is None or old is new.grad for old, new in zip(before, ours.parameters(), strict=True)),
        collectives=started,
    )


def with_the_tower_left_out(job):
    """FSDP2 has the rest of the model."""
    accel.patch_all(**job.patches, strict=True)
    model, mesh = job.model(), init_device_mesh("cpu", (distributed.get_world_size(),))
    tower = list(model.model.visual.parameters())
    for layer in model.model.language_model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(tower))
    job.loss(model, job.batch(distributed.get_rank()), True).backward()
    had_gradients = any(parameter.grad is not None for parameter in tower)
    with jobs.collectives() as started:
        all_reduce_gradients(tower)
    return SimpleNamespace(gradients=jobs.gradients(model), had_gradients=had_gradients, collectives=started)


def average_of(values, dtype=torch.float32, members=None):
    """Each rank has one of the `values` as its gradient. Returns that afterwards, or the error."""
    parameter = nn.Parameter(torch.zeros(1, dtype=dtype))
    parameter.grad = torch.full_like(parameter, values[distributed.get_rank()])
    try:
        all_reduce_gradients(parameter, members and distributed.new_group(members))
    except ValueError as error:
        return str(error)
    return parameter.grad.item()


def of_sharded_parameters():
    layer = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    with pytest.raises(TypeError) as error:
        all_reduce_gradients(layer.parameters())
    return str(error.value)
