"""The fused node under the rest of PyTorch: other dtypes, modes, transforms, hooks and the compiler."""

import functools

import family_models
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import accel
from helpers import assert_close, fallbacks, kernel_calls
from lora_models import adapted, assert_no_worse, batch_for, fused_nodes, like_stock, step


@pytest.fixture
def model():
    return adapted(family_models.build("qwen3", "eager"), lora_dropout=0.1).train()


@pytest.fixture
def mlp(model):
    return model.get_decoder().layers[0].mlp


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def assert_like_stock(run, tolerance=1e-4):
    """Returns the number of layers that were fused one by one."""
    torch.manual_seed(0)
    stock = run()
    accel.patch_all(strict=True)
    torch.manual_seed(0)
    with kernel_calls("cpu") as calls:
        assert_close(run(), stock, tolerance)
    return calls["lora_linear"]


def test_fp16_with_a_scaler_and_accumulation():
    def run(dtype):
        model = adapted(family_models.build("qwen3").half().to(dtype), lora_dropout=0.1).train()
        scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**10), torch.optim.SGD(trained(model))
        for _ in range(2):
            with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
                loss = model(**batch_for(model)).loss
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}, fused_nodes(loss)

    (truth, _), (stock, _) = run(torch.float32), run(torch.float16)
    accel.patch_all(strict=True)
    results, nodes = run(torch.float16)
    assert nodes.total() == 2 * 4
    assert_no_worse(results, stock, truth)


def test_bf16_adapters_without_autocast(model):
    truth, _ = step(model.bfloat16().float())
    stock, _ = step(model.bfloat16())
    accel.patch_all(strict=True)
    results, nodes = step(model)
    assert nodes.total() == 2 * 4
    assert {t.dtype for name, t in results.items() if "lora_" in name} == {torch.bfloat16}
    assert_no_worse(results, stock, truth)


def test_autocast_around_the_backward_of_an_fp32_forward(mlp):
    """Stock's matmuls would follow it. The fused node keeps the forward's dtype."""
    x = torch.randn(2, 5, 128, requires_grad=True)
    accel.patch_all(strict=True)
    total = mlp(x).square().sum()
    assert fused_nodes(total)
    outside = torch.autograd.grad(total, [x, *trained(mlp)], retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(torch.autograd.grad(total, [x, *trained(mlp)]), outside, 0)


def test_inference_mode(model):
    assert assert_like_stock(torch.inference_mode()(lambda: model(**batch_for(model)).logits)) == 2


def test_training_on_features_from_inference_mode(mlp):
    """Autograd may not save those. Stock saves only what dropout makes of them."""
    with torch.inference_mode():
        x = torch.randn(2, 5, 128)
    assert_like_stock(lambda: torch.autograd.grad(mlp(x).square().sum(), trained(mlp)))
    assert fallbacks("lora") == {("unsupported", "the input")}


@pytest.mark.parametrize("shape", [(128,), (3, 128), (2, 3, 2, 128), (2, 0, 128)], ids=str)
def test_outputs_of_any_shape_can_be_changed_in_place(mlp, shape):
    x = torch.randn(shape, requires_grad=True)

    def run():
        outputs = mlp(x).relu_(), mlp.up_proj(x).mul_(3)
        return *outputs, *torch.autograd.grad(sum(t.sum() for t in outputs), [x, *trained(mlp)])

    assert assert_like_stock(run) == bool(x.numel())


def test_a_transposed_input_gets_stocks_mask(mlp):
    x = torch.randn(5, 2, 128).transpose(0, 1)
    assert_like_stock(lambda: mlp(x))
    assert fallbacks("lora") == {("unsupported", "the input of a dropout")}


def test_a_batch_of_gradients(model):
    def run():
        logits = model(**batch_for(model)).logits[0, -1, :3]
        return torch.autograd.grad(logits, trained(model), torch.eye(3), is_grads_batched=True)

    assert assert_like_stock(run) == 2


@pytest.mark.parametrize("used", ["keys", "values"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_projections_that_the_loss_does_not_use_get_no_gradient(model, used, dtype):
    """The loss reads the last layer's cache. Weight decay would move a parameter whose gradient is zeros."""
    model.to(dtype).requires_grad_()

    def run():
        model.zero_grad()
        cache = model(**batch_for(model) | {"use_cache": True}).past_key_values
        getattr(cache.layers[-1], used).float().pow(3).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert assert_like_stock(run, 1e-4 if dtype == torch.float32 else 0.2) == 2


def test_gradients_by_sample_with_torch_func(mlp):
    x, weights = torch.randn(3, 5, 128), {name: p for name, p in mlp.named_parameters() if p.requires_grad}
    of_one = torch.func.grad(lambda weights, x: torch.func.functional_call(mlp, weights, x).square().sum())
    assert not assert_like_stock(lambda: torch.vmap(of_one, (None, 0), randomness="different")(weights, x))
    assert fallbacks("lora") == {("compiling", "a torch.func transform")}


def test_offloading_is_handed_nothing_in_the_backward(model):
    """TRL's would take that for the next forward, and raise."""
    stored = []

    def offloading_step(model):
        def pack(tensor):
            assert torch._C._current_graph_task_id() == -1
            stored.append(tensor.detach().clone())
            return len(stored) - 1

        with saved_tensors_hooks(pack, stored.__getitem__):
            return step(model)

    assert like_stock(model, run=offloading_step)["gated"] == 2


def test_unpatching_before_the_backward(model):
    def loss(model, batch):
        found = model(**batch).loss
        accel.unpatch_all()
        return found

    assert like_stock(model, run=functools.partial(step, loss_of=loss))


def test_unpatching_restores_stock_bit_for_bit(model):
    stock, _ = step(model)
    accel.patch_all(strict=True)
    assert step(model)[1]
    accel.unpatch_all()
    results, nodes = step(model)
    assert not nodes
    assert_close(results, stock, 0)


@pytest.mark.on_demand
@pytest.mark.parametrize("fullgraph", [True, False], ids=["one graph", "a break in a layer"])
def test_a_compiled_model(model, fullgraph):
    if not fullgraph:
        layer = model.get_decoder().layers[0].mlp.up_proj.lora_A.default
        layer.register_forward_hook(torch.compiler.disable(lambda *_: None))
    stock, _ = step(model)
    accel.patch_all(strict=True)
    torch.compiler.reset()
    model.compile(fullgraph=fullgraph, backend="aot_eager")
    assert_close(step(model)[0], stock, 1e-4)
