"""The `attention` patch gives a kernel the calls that it serves, and leaves the rest to transformers."""

import family_models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import accel
from accel._dispatch._accuracy import maker
from accel._dispatch._select import is_offered
from accel._registry._op import OPS
from accel.patches.transformers.attention_guards import SdpaGuard
from accel.patches.transformers.layers.attention import _attend
from helpers import assert_close, fallbacks, kernel_calls, on_demand


class AttentionDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__:
            self.seen.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def offered(target):
    if not is_offered("attention", torch.device(target.device)):
        pytest.skip("attention is left to PyTorch")


def text_model(device="cpu", dtype=torch.bfloat16):
    return family_models.build("qwen3").to(device, dtype), torch.arange(24, device=device).view(2, 12)


def inputs(kind):
    """For Qwen3-VL, with each of its ways to attend."""
    batch = family_models.batch("qwen3_vl")
    if kind == "packed":
        positions = torch.cat([torch.arange(5), torch.arange(7)]).expand(4, 1, -1)
        return {"input_ids": torch.arange(12)[None], "position_ids": positions, "use_cache": False}
    if kind == "one image":
        first = {name: batch[name][:1, :9] for name in ("input_ids", "mm_token_type_ids") if name in batch}
        return first | {"pixel_values": batch["pixel_values"][:24], "image_grid_thw": batch["image_grid_thw"][:1]}
    return batch


def dtypes_of_attention(kind, **options):
    model, batch = family_models.build("qwen3_vl").bfloat16(), inputs(kind)
    accel.patch_all(strict=True, **options)
    with AttentionDtypes() as dtypes, kernel_calls("mine") as calls, torch.no_grad():
        model(**batch)
    return dtypes.seen, calls


seen_whole = pytest.mark.skipif(torch.__version__ < (2, 9), reason="its SDPA takes grouped heads by plain operators")
each_kind = pytest.mark.parametrize(
    "kind", ["padded, with images", "one image", pytest.param("packed", marks=seen_whole)]
)


@each_kind
def test_without_bf16_instructions_attention_runs_in_fp32(kind):
    assert dtypes_of_attention(kind, skip="linear")[0] == {torch.float32}


@each_kind
def test_a_plugins_linear_leaves_attention_alone(add_plugin, kind):
    add_plugin(accel.Backend("mine", "cpu", lambda: [accel.Kernel("linear", OPS["linear"].reference, composite=True)]))
    dtypes, calls = dtypes_of_attention(kind, skip="cpu")
    assert calls["linear"]
    assert dtypes == {torch.bfloat16}


def test_fp32_on_the_cpu_is_stocks_own_and_no_fallback():
    model, ids = text_model(dtype=torch.float32)
    stock = model(ids).logits
    accel.patch_all(only="attention", strict=True)
    with kernel_calls("cpu") as calls:
        assert torch.equal(model(ids).logits, stock)
    assert not calls
    assert not fallbacks()


@pytest.mark.usefixtures("offered")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_generation(target, cache, padded):
    model, ids = text_model(target.device)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": (ids >= 3 * padded).long(), "cache_implementation": cache, "disable_compile": True}
    stock = model.generate(ids, **options)
    accel.patch_all(only="attention", strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(model.generate(ids, **options).logits, stock.logits, 2e-2)
    # Two layers in three steps, of which the NPU takes a prefill that has no mask.
    assert calls["attention"] == (2 * (not padded) if target.backend == "npu" else 6)
    assert not fallbacks()


@pytest.mark.usefixtures("offered")
def test_a_single_image_goes_to_the_kernel_with_or_without_the_towers_patch(target):
    tower = family_models.build("qwen3_vl").model.visual.to(target.device, torch.bfloat16)
    image = [inputs("one image")[name].to(target.device) for name in ("pixel_values", "image_grid_thw")]
    stock = tower(*image)[0]
    for patches in (["attention"], ["attention", "vision_attention"]):
        accel.patch_all(only=patches, strict=True)
        with kernel_calls(target.backend) as calls:
            assert_close(tower(*image)[0], stock, 2e-2)
        assert calls == {"attention": 2}


@pytest.mark.usefixtures("offered")
def test_autocast_with_fp32_weights(target):
    model, ids = text_model(target.device, torch.float32)
    with torch.autocast(model.device.type, torch.bfloat16):
        stock = model(ids).logits
        accel.patch_all(only="attention", strict=True)
        with kernel_calls(target.backend) as calls:
            assert_close(model(ids).logits, stock, 2e-2)
    assert calls == {"attention": 2}


@pytest.mark.usefixtures("offered")
@pytest.mark.parametrize("masked", [False, on_demand(True)])
def test_it_compiles_whole(target, masked):
    model, ids = text_model(target.device)
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool).triu().to(target.device) if masked else None
    stock = model(ids, mask, use_cache=False).logits
    accel.patch_all(only="attention", strict=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids, mask, use_cache=False).logits, stock, 2e-2)
    # On an NPU the vendor's operator stays out of graphs.
    assert f":attention={'cpu' if target.backend == 'cpu' else 'none'};" in torch.compiler.config.cache_key_tag


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({}, True),
        ({"is_causal": False}, True),
        ({"is_causal": True, "scaling": 0.3}, True),
        ({"attention_mask": torch.eye(6, dtype=torch.bool).flip(0)[None, None]}, True),
        ({"attention_mask": torch.eye(6).bfloat16()[None, None]}, False),
        ({"attention_mask": torch.eye(6, dtype=torch.bool)}, False),
        ({"dropout": 1.0}, False),
        ({"output_attentions": True}, False),
    ],
    ids=["causal", "bidirectional", "scaled", "bool mask", "float mask", "flat mask", "dropout", "weights"],
)
def test_each_option_means_what_it_does_in_transformers(options, served):
    layer = text_model()[0].model.layers[0].self_attn
    make, options = maker("cpu", torch.bfloat16), {"attention_mask": None, **options}
    args = layer, make(2, 2, 6, 64), make(2, 1, 6, 64), make(2, 1, 6, 64)
    with kernel_calls("cpu") as calls:
        ours = _attend(SdpaGuard(), sdpa_attention_forward, *args, **options)
        assert_close(ours, sdpa_attention_forward(*args, **options), 1e-2)
    assert bool(calls) == served
