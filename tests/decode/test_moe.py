"""The steps of a mixture of experts."""

import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import full_fp32
from accel._models import tiny_model
from accel._models._building import new_model, transformers_release
from accel._models._families import FAMILIES
from generation import assert_same, decoding, generate
from helpers import assert_close, can_serve, fallbacks, kernel_calls, on_demand, slow_in_triton

has_registry = pytest.mark.skipif(transformers_release() < (5, 0), reason="the registry came with 5.0")
MOE = [family.model_type for family in FAMILIES if family.moe]


def build(options=(), layers=1, **text):
    description = tiny_model.describe("qwen3_vl_moe", layers=layers)
    description["text_config"] |= {"mlp_only_layers": [], "moe_intermediate_size": 32, **text}
    return family_models.randomised(lambda: new_model(description, **dict(options)))


def prompt(rows, device):
    ids = torch.arange(1, 1 + 2 * rows, device=device).view(rows, 2)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def calls_of(name):
    return sum(kernel.calls for kernel in accel.status().kernels if kernel.name == name)


@pytest.mark.rig("cuda")
@pytest.mark.parametrize("rows", [1, on_demand(8), on_demand(32)])
def test_launches_in_a_replayed_layer(driver, rows):
    if not can_serve("experts", "cuda"):
        pytest.skip("the kernels need a newer GPU")

    def captured_launches(layers):
        model = build(layers=layers, num_experts=25, num_experts_per_tok=8).to("cuda", torch.bfloat16)
        before = driver.count("captures")

        def once_captured(ids, scores, **_):
            return ids.new_full((rows,), driver.count("captures") > before, dtype=torch.bool)

        with driver.counting("captures", "captured launches") as counts:
            generate(model, prompt(rows, "cuda"), 200, stopping_criteria=[once_captured])
        assert counts["captures"] == 1, fallbacks()
        return counts["captured launches"]

    accel.patch_all(strict=True)
    # On 4.57 the router is stock, and spreads the weights over all experts, from where they are gathered again.
    assert captured_launches(2) - captured_launches(1) == (16 if transformers_release() >= (5, 0) else 21)


@slow_in_triton
@pytest.mark.parametrize("model_type", [on_demand(name, unless=name == "qwen3_vl_moe") for name in MOE])
def test_stocks_tokens(target, model_type):
    """In fp32, where no two experts come close to a tie."""
    if model_type != "qwen3_vl_moe" and transformers_release() < (5, 0):
        pytest.skip("this release has a module for each expert")
    model, batch = family_models.build(model_type).to(target.device), prompt(2, target.device)
    with full_fp32(model.device):
        stock = generate(model, batch, 16)
        accel.patch_all(strict=True)
        with decoding() as totals, kernel_calls(target.backend) as calls:
            assert_same(generate(model, batch, 16), stock)
    if can_serve("experts", target.device):
        assert calls["experts"] > 2, "the steps, and not only the prefill"
        assert not fallbacks("experts")
        assert all(
            p.has_run for p in accel.status().patches if (p.name, p.module) == ("experts", type(model).__module__)
        )
    if target.backend == "cuda" and can_serve("experts", target.device):
        assert calls_of("decode_experts") == calls["experts"]
        divides = getattr(model.get_decoder().layers[-1].mlp.gate, "norm_topk_prob", transformers_release() >= (5, 0))
        assert calls["routing_weights"] == calls["experts"] * divides
    if target.device != "cpu" and "generate" in family_models.BY_TYPE[model_type].patches:
        assert totals.replayed_steps, fallbacks()


@has_registry
@slow_in_triton
def test_batched_mm_is_kept_if_the_user_chose_it(target):
    model = build({"experts_implementation": "batched_mm"}).to(target.device)
    accel.patch_all(only="experts", strict=True)
    with kernel_calls(target.backend) as calls:
        generate(model, prompt(1, target.device), 3)
    assert not calls["experts"]


@has_registry
@slow_in_triton
@pytest.mark.parametrize(
    "model_type", [on_demand(name, unless=name.startswith(("qwen3_vl", "qwen3_m"))) for name in MOE]
)
@pytest.mark.parametrize("is_divided", [True, False])
def test_a_hook_on_the_router_sees_stocks_logits_and_choice(target, model_type, is_divided):
    block = family_models.build(model_type).get_decoder().layers[-1].mlp.to(target.device, torch.bfloat16)
    if not (is_divided or hasattr(block.gate, "norm_topk_prob")):
        pytest.skip("this router always divides")
    block.gate.norm_topk_prob, seen = is_divided, []
    block.gate.weight.data[1:] = block.gate.weight.data[-1]  # three experts tie
    block.gate.register_forward_hook(lambda module, args, output: seen.append(output))
    x = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0)).to(target.device, torch.bfloat16)
    with torch.no_grad():
        stock = block(x)
        accel.patch_all(only="experts", strict=True)
        with kernel_calls(target.backend) as calls:
            assert_close(block(x), stock, 1e-2)
    (stocks_logits, stocks_weights, stocks_ids), (logits, weights, ids) = seen
    assert torch.equal(logits, stocks_logits)
    assert torch.equal(ids, stocks_ids)
    assert_close(weights, stocks_weights, 1e-6)
    assert calls["routing_weights"] == (is_divided and target.backend == "cuda")


@slow_in_triton
def test_lora_on_the_experts(target):
    peft = pytest.importorskip("peft")
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=parameters, init_lora_weights=False)
    model, batch = peft.get_peft_model(build(), config).to(target.device).eval(), prompt(2, target.device)
    with full_fp32(torch.device(target.device)):
        stock = generate(model, batch, 3)
        accel.patch_all(only="experts", strict=True)
        with kernel_calls(target.backend) as calls:
            assert_same(generate(model, batch, 3), stock)
    assert calls["experts"] == 3 * can_serve("experts", target.device)
