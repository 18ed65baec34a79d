"""A vision tower of any depth, and a step on it."""

import copy

import torch

from accel._models import tiny_model
from accel._models._building import new_model

GRIDS = ((1, 4, 6), (2, 4, 2))


def tower(depth=4, checkpointing=None):
    """`checkpointing` is its `use_reentrant`, if it is on."""
    description = copy.deepcopy(tiny_model.describe(layers=1))
    description["vision_config"] |= {"depth": depth, "deepstack_visual_indexes": [1]}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = new_model(description, attn_implementation="sdpa").train()
    if checkpointing is not None:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": checkpointing})
    return model.model.visual


def outputs_of(module, grids=GRIDS):
    grids, weight = torch.tensor(grids), next(module.parameters())
    pixels = torch.randn(int(grids.prod(1).sum()), 96, generator=torch.Generator().manual_seed(0))
    output = module(pixels.to(weight.device, weight.dtype), grid_thw=grids.to(weight.device))
    last, levels = output[-2:] if isinstance(output, tuple) else (output.pooler_output, output.deepstack_features)
    return last, *levels


def loss_of(module, grids=GRIDS):
    return sum(each.float().square().mean() for each in outputs_of(module, grids))


def gradients(module):
    found = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}
    module.zero_grad()
    return found


def step(module, grids=GRIDS):
    loss_of(module, grids).backward()
    return gradients(module)


def assert_identical(found, expected):
    assert found.keys() == expected.keys() != set()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
