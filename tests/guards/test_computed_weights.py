"""A weight that is computed on access is read as often as in stock, since each read may draw random numbers."""

import collections
import importlib.util

import family_models
import pytest
import torch
from family_models import BY_TYPE
from torch import nn
from torch.nn.utils import parametrize

import accel
from accel._guards._modules import why_not_all_tolerated
from accel._models._families import find_family
from accel.plugin import Bypassed, why_not_bare
from helpers import assert_close, fallbacks, kernel_calls, on_demand


class Noisy(nn.Module):
    def __init__(self, reads, name):
        super().__init__()
        self.reads, self.name = reads, name

    def forward(self, weight):
        self.reads[self.name] += 1
        return weight * (1 + torch.rand_like(weight) / 8)


def by_parametrization(module, name, noisy):
    parametrize.register_parametrization(module, name, noisy, unsafe=True)


def by_property(module, name, noisy):
    computed = property(lambda self: noisy.forward(self._parameters[name]))
    module.__class__ = type("Computing", (type(module),), {name: computed})


def by_getattr(module, name, noisy):
    inherited = type(module).__getattr__

    def attribute(self, wanted):
        return noisy.forward(inherited(self, wanted)) if wanted == name else inherited(self, wanted)

    module.__class__ = type("Computing", (type(module),), {"__getattr__": attribute})


each_way = pytest.mark.parametrize("way", [by_parametrization, by_property, by_getattr])


def count_reads(model, way, only=""):
    reads = collections.Counter()
    for path, module in list(model.named_modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            if only in f"{path}.{name}":
                way(module, name, Noisy(reads, f"{path}.{name}"))
    return reads


def assert_reads_like_stock(model, reads, work, tolerance=1e-4, **options):
    def run():
        torch.manual_seed(0)
        reads.clear()
        model.zero_grad()
        work().backward()
        accel.status()
        return dict(reads), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    stock_reads, stock = run()
    accel.patch_all(strict=True, **options)
    patched_reads, patched = run()
    assert stock_reads
    assert patched_reads == stock_reads
    assert_close(patched, stock, tolerance)


def loss_of(model):
    batch = family_models.batch(find_family(model.config.model_type).model_type)
    return lambda: model.train()(**batch, labels=batch["input_ids"], use_cache=False).loss


@pytest.mark.parametrize(
    ("model_type", "way", "only"),
    [
        ("qwen3_vl_moe", by_parametrization, ""),
        ("qwen3_5", by_property, ""),
        ("qwen3_vl", by_getattr, ".bias"),
        *(on_demand(model_type, by_parametrization, "") for model_type in BY_TYPE),
    ],
)
def test_every_weight_of_a_model(model_type, way, only):
    model = family_models.build(model_type)
    assert_reads_like_stock(model, count_reads(model, way, only), loss_of(model), 1e-3, fused_loss=True)


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs PEFT")
@pytest.mark.parametrize("only", ["lora_A", "lora_B", "base_layer", "modules_to_save"])
def test_the_parts_of_an_adapted_model(only):
    from lora_models import adapted

    model = adapted(family_models.build("qwen3"), modules_to_save=["lm_head"])
    assert_reads_like_stock(model, count_reads(model, by_parametrization, only), loss_of(model), fused_loss=True)
    assert ("unsupported", "ParametrizedLinear") in fallbacks("fused_loss" if only == "modules_to_save" else "lora")


@each_way
def test_token_logprobs_reads_the_head_once_and_the_rest_stays_fused(way):
    model, ids = family_models.build("qwen3"), torch.arange(5, 15)[None]
    reads = count_reads(model, way, "lm_head")
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        accel.token_logprobs(model, input_ids=ids, labels=ids)
    assert reads == {"lm_head.weight": 1}
    assert calls["swiglu"] == calls["norm_rotary_qk"] == 2


@each_way
def test_no_policy_takes_such_a_layer_for_a_plain_one(way):
    accel.patch_all(strict=True)
    model = nn.Sequential(nn.Linear(4, 4))
    reads = count_reads(model, way)
    reads.clear()
    assert why_not_bare(model[0], Bypassed(nn.Linear)).cause == "unsupported"
    assert {why_not_all_tolerated(model, policy).cause for policy in ("reshape", "replay")} == {"unsupported"}
    assert not reads


def test_a_subclass_with_a_property_of_its_own_is_plain():
    class Labelled(nn.Linear):
        label = property(lambda self: "labelled")

    accel.patch_all(strict=True)
    assert why_not_bare(Labelled(4, 4), Bypassed(nn.Linear)) is None
    assert why_not_all_tolerated(Labelled(4, 4), "reshape") is None


def test_a_compiled_model_reads_it_once():
    mlp, x = family_models.build("qwen3").model.layers[0].mlp.bfloat16(), torch.randn(3, 128).bfloat16()
    parametrize.register_parametrization(mlp.up_proj, "weight", nn.Dropout(0.5))
    torch.manual_seed(0)
    stock = mlp(x)
    accel.patch_all(strict=True)
    compiled = torch.compile(mlp, backend="eager", fullgraph=True)
    torch.manual_seed(0)
    assert_close(compiled(x), stock, 2e-2)
