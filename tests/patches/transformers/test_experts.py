"""MoE blocks and whole MoE models against stock."""

import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import maker
from accel._models import tiny_model
from accel._models._building import new_model, transformers_release
from accel._registry._op import OPS
from accel.benchmarks.runner.counter import counting
from helpers import (
    FUNCTIONS,
    assert_close,
    can_serve,
    fallbacks,
    first_sample,
    kernel_calls,
    on_demand,
    require_kernels,
    served,
    slow_in_triton,
)

has_registry = pytest.mark.skipif(transformers_release() < (5, 0), reason="the registry came with 5.0")


def build(options=(), **text):
    description = tiny_model.describe("qwen3_vl_moe")
    description["text_config"] |= text
    return family_models.randomised(lambda: new_model(description, **dict(options)))


def block_of(model):
    return model.model.language_model.layers[1].mlp


def both_ways(block, x):
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    return y, *torch.autograd.grad(y, [x, *block.parameters()], x.detach().cos())


def tokens(count, device="cpu", dtype=torch.float32):
    return torch.randn(1, count, 128, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()


@pytest.mark.parametrize(
    ("k", "count", "width", "training"),
    [
        pytest.param(1, 9, 48, True, marks=slow_in_triton),
        (2, 1, 48, False),
        (4, 5, 64, True),
        on_demand(2, 1, 64, True),
        on_demand(4, 9, 48, False),
    ],
)
def test_a_block(target, k, count, width, training):
    """A width of 64 makes gate and up one square matrix. One token leaves experts idle."""
    block = block_of(build(num_experts_per_tok=k, moe_intermediate_size=width)).train(training)
    stock = both_ways(block, tokens(count))
    accel.patch_all(only="experts", strict=True)
    with kernel_calls(target.backend) as calls:
        found = [t.cpu() for t in both_ways(block.to(target.device), tokens(count, target.device))]
    assert calls == ({"experts": 1} if can_serve("experts", target.device) else {})
    for value, expected in zip(found, stock, strict=True):
        torch.testing.assert_close(value, expected, rtol=1e-4, atol=1e-7)  # at top 1, the router's gradient is zero


@pytest.mark.skipif(transformers_release() < (5, 1), reason="the model returns no router logits")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_router_logits_and_the_balancing_loss(checkpointing):
    model, batch = build(router_aux_loss_coef=0.5).train(), tiny_model.batch()
    batch |= {"labels": batch["input_ids"], "output_router_logits": True, "use_cache": False}
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        output = model(**batch)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.loss, output.aux_loss, output.router_logits, gradients

    stock = step()
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(step(), stock, 1e-4)
    assert calls["experts"] == 1 + checkpointing


@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
def test_devices_repeat_bit_for_bit_and_never_wait_for_the_host(target, dtype):
    require_kernels(OPS["experts"], target.device)
    block, x = block_of(build()).to(target.device, dtype), tokens(7, target.device, dtype)
    accel.patch_all(only="experts", strict=True)
    assert_close(both_ways(block, x), both_ways(block, x), 0)
    if target.backend != "cpu":
        with kernel_calls(target.backend) as calls, counting(block) as totals:
            both_ways(block, x)
        assert (calls, totals["host_syncs"]) == ({"experts": 1}, 0)


@pytest.mark.skipif(transformers_release() < (5, 0), reason="stock raises")
def test_autocast_with_fp32_weights():
    block = block_of(build()).train()
    run = torch.autocast("cpu", torch.bfloat16)(block.forward)
    stock = run(tokens(9))
    accel.patch_all(only="experts", strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(run(tokens(9)), stock, 1e-2)
    assert calls == {"experts": 1}


@has_registry
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_the_users_choice_is_respected(implementation):
    block = block_of(build({"experts_implementation": implementation}))
    stock = block(tokens(3))
    accel.patch_all(only="experts", strict=True)
    with kernel_calls("cpu") as calls:
        assert torch.equal(block(tokens(3)), stock)
    assert not calls


@has_registry
def test_the_registry_is_restored():
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as table

    build()
    stock = dict(table)
    accel.patch_all(strict=True)
    assert dict(table) != stock
    accel.unpatch_all()
    assert dict(table) == stock


@has_registry
@pytest.mark.parametrize(
    ("meddle", "fallback"),
    [
        (lambda experts: setattr(experts, "act_fn", torch.nn.GELU()), ("unsupported", "GELU")),
        (lambda experts: setattr(experts, "_apply_gate", lambda both: both[:, :48]), ("replaced", "the experts")),
        (lambda experts: setattr(experts.config, "num_experts", 8), ("sharded", "the experts")),
    ],
)
def test_unusual_experts_are_left_to_stock(meddle, fallback):
    block = block_of(build())
    meddle(block.experts)
    stock = block(tokens(9))
    accel.patch_all(only="experts", strict=True)
    assert torch.equal(block(tokens(9)), stock)
    assert fallbacks("experts") == {fallback}


def test_lora_on_the_experts():
    peft = pytest.importorskip("peft")
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=parameters, init_lora_weights=False)
    model, batch = peft.get_peft_model(build(), config), tiny_model.batch()
    stock = tiny_model.train(model, batch)
    assert len(stock) == 2 + 4
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(tiny_model.train(model, batch), stock, 1e-4)
    assert calls["experts"] == 1


@has_registry
@pytest.mark.on_demand
def test_the_compiler_gets_stocks_experts():
    block, x = block_of(build()).bfloat16(), tokens(9, dtype=torch.bfloat16)
    stock = block(x)
    accel.patch_all(strict=True)
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), stock, 1e-2)


@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
@slow_in_triton
def test_a_batch_of_gradients(target, how):
    op = OPS["experts"]
    require_kernels(op, target.device)
    args = op.needing_gradients(first_sample(op, maker(target.device, torch.float32)))
    rows = maker(target.device, torch.float32)(2, *args[0].shape)

    def batched(y):
        if how == "vmap":
            return torch.vmap(lambda row: torch.autograd.grad(y, op.leaves(args), row))(rows)
        return torch.autograd.grad(y, op.leaves(args), rows, is_grads_batched=True)

    with served(op, target.backend, target.device):
        assert_close(batched(FUNCTIONS["experts"](*args)), batched(op.reference(*args)))


@pytest.mark.skipif(transformers_release() < (5, 0), reason="this release has no registry")
@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("mapping", ["_global_mapping", "_local_mapping"])
def test_the_users_entry_in_the_registry_runs(monkeypatch, mapping, patched_first):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as table

    model, batch = tiny_model.build("qwen3_vl_moe"), tiny_model.batch()
    key = "auto" if "auto" in table else "grouped_mm"
    stock = table[key]
    if patched_first:
        accel.patch_all()
    getattr(table, mapping)[key] = lambda *args: 2 * stock(*args)
    try:
        if not patched_first:
            accel.patch_all()
        with kernel_calls("cpu") as calls:
            patched = model(**batch).logits
        status = accel.status()
        accel.unpatch_all()
        assert_close(patched, model(**batch).logits)
    finally:
        table._local_mapping.pop(key, None)
        table._global_mapping[key] = stock
    assert not calls["experts"]
    own = [p for p in status.patches if p.module == type(model).__module__]
    assert {each.cause for each in (*own, *status.fallbacks) if each.name == "experts"} - {None} == {"replaced"}


@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
@slow_in_triton
def test_a_second_derivative_in_bf16(target, trained):
    """An NPU permutes only bf16 rows by its own operators, and frozen experts save no input."""
    op = OPS["experts"]
    require_kernels(op, target.device)
    args = first_sample(op, maker(target.device, torch.bfloat16))

    def second(run, *args):
        leaves = [each.requires_grad_() for each in args[: 4 if trained else 2]]
        first = torch.autograd.grad(run(*args).float().square().sum(), leaves, create_graph=True)
        return [each.float().cpu() for each in torch.autograd.grad(sum(t.square().sum() for t in first), leaves)]

    exact = second(op.reference, *(each.cpu().float() for each in args[:4]), args[4].cpu())
    with kernel_calls(target.backend) as calls:
        assert_close(second(FUNCTIONS["experts"], *args), exact, 3e-2)
    assert calls["experts"] == 1
