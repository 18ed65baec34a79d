"""`compact` gives stock's result on quantised weights, or falls back where a token depends on the others."""

import pytest
import torch

import accel
from accel._dispatch._accuracy import relative_error
from accel.patches.transformers.module_guards import why_not_known
from generation import with_lora
from helpers import fallbacks, on_demand
from shared_batches import GROUP, as_text, batch_of, like_stock, real_in, step

pytestmark = pytest.mark.filterwarnings("ignore:.*use_reentrant")
PADDED = as_text(GROUP)
UNPADDED = [[*range(1, 9), *answer] for answer in ([10, 11], [12, 13], [10, 14])]
# A difference in the last bit of an activation can move it to the next of its 256 levels.
ROUNDS_ACTIVATIONS = 2e-3
OVER_THE_BATCH = {
    "int8 with outliers": "llm_int8_threshold",
    "ao int8 by tensor": "granularity",
    "ct fp8 by tensor": "compressed-tensors",
}


def logits_of(model, rows):
    batch = batch_of(rows, device=model.device)
    return torch.no_grad()(lambda: model(**batch).logits[real_in(batch)])


@pytest.mark.parametrize("name", ["nf4", "ao int8", "ct int4", *map(on_demand, ["nested fp4", "ao fp8", "ao intx"])])
def test_weights_alone(checkpoints, name):
    saved = like_stock(logits_of(checkpoints.load(name), PADDED))
    assert (saved.padding_tokens, saved.shared_tokens, fallbacks("compact")) == (3, 21, set())


@pytest.mark.parametrize("name", ["int8", "ao int8 by token", *map(on_demand, ["ct fp8 by token", "ao intx by token"])])
def test_activations_that_are_scaled_by_token(checkpoints, name):
    # torchao puts each token's largest activation halfway between two levels.
    saved = like_stock(logits_of(checkpoints.load(name), PADDED), 5 * ROUNDS_ACTIVATIONS)
    assert (saved.padding_tokens, saved.shared_tokens, fallbacks("compact")) == (3, 21, set())


@pytest.mark.parametrize("name", ["int8 with outliers", "ao int8 by tensor", on_demand("ct fp8 by tensor")])
def test_a_maximum_over_the_batch_lets_only_repeats_go(checkpoints, name):
    model = checkpoints.load(name)
    # A change in the last bit of its embeddings moves the logits of stock itself by up to 8e-3.
    assert like_stock(logits_of(model, UNPADDED), 5 * ROUNDS_ACTIVATIONS).shared_tokens == 17
    assert not fallbacks("compact")
    saved = like_stock(logits_of(model, PADDED), 5 * ROUNDS_ACTIVATIONS)
    assert (saved.padding_tokens, saved.shared_tokens) == (0, 0)
    assert fallbacks("compact") == {("quantised", OVER_THE_BATCH[name])}
    assert why_not_known(model.model, "reshape")[:2] == ("quantised", OVER_THE_BATCH[name]), "nor may rows leave a step"


@pytest.mark.on_demand
@pytest.mark.parametrize("name", OVER_THE_BATCH)
def test_there_stock_does_depend_on_the_other_tokens(checkpoints, name):
    model = checkpoints.load(name)
    alone, together = logits_of(model, PADDED[:1])(), logits_of(model, PADDED)()
    assert relative_error(alone, together[: len(alone)]) > ROUNDS_ACTIVATIONS


@pytest.mark.rig("cuda")
@pytest.mark.on_demand
@pytest.mark.parametrize(
    ("name", "refusals"),
    [
        *[(name, set()) for name in ("nf4", "int8", "ao int4", "ao fp8 by token")],
        ("ao fp8 by tensor", {("quantised", "granularity")}),
        ("int8 with outliers", {("quantised", "llm_int8_threshold")}),
    ],
)
def test_with_the_kernels_for_a_gpu(checkpoints, name, refusals):
    model = checkpoints.load(name, "cuda", torch.bfloat16)
    assert like_stock(logits_of(model, UNPADDED), 5e-2, skip=["cuda"]).shared_tokens == 17
    assert like_stock(logits_of(model, PADDED), 5e-2, skip=["cuda"]).padding_tokens == (0 if refusals else 3)
    assert fallbacks("compact") == refusals


@pytest.mark.on_demand
def test_offloaded_weights_of_compressed_tensors(checkpoints):
    model = checkpoints.load("ct int4")
    offload = pytest.importorskip("compressed_tensors.offload.module")
    logits_of(model, PADDED)()
    offload.offload_module(model.model.layers[0], "cpu", "cpu")  # as for a block of a device map
    assert like_stock(logits_of(model, PADDED)).shared_tokens == 0
    assert fallbacks("compact") == {("sharded", "layers.0")}


@pytest.mark.on_demand
def test_equal_images_are_shared_even_then(checkpoints):
    model = checkpoints.load("int8 with outliers", model_type="qwen3_vl")
    saved = like_stock(logits_of(model, GROUP), 5 * ROUNDS_ACTIVATIONS)
    assert (saved.shared_patches, saved.shared_tokens) == (32, 0)


@pytest.mark.parametrize(
    ("name", "use_dora"),
    [
        *[(name, False) for name in ("int8", "ao int8")],
        *[on_demand(name, False) for name in ("nf4", "ao fp8", "ct int4")],
        *[on_demand(name, True) for name in ("nf4", "ao int8", "ct int4")],  # stock's DoRA fails on 8-bit layers
    ],
)
def test_training_adapters(checkpoints, name, use_dora):
    model = checkpoints.load(name)
    if name == "ct int4":  # PEFT needs the weights expanded
        logits_of(model, PADDED)()
    model = with_lora(model, use_dora=use_dora)
    model.gradient_checkpointing_enable()
    saved = like_stock(lambda: step(model, batch_of(PADDED)))
    assert (saved.padding_tokens, saved.shared_tokens, fallbacks("compact")) == (3, 21, set())


@pytest.mark.on_demand
def test_a_forward_in_between_is_no_change_to_the_model(checkpoints):
    """An 8-bit layer keeps the outlier columns of its latest call."""
    model, batch = with_lora(checkpoints.load("int8 with outliers")), batch_of(UNPADDED)

    def run():
        output = model(**batch, output_hidden_states=True, use_cache=False)
        logits_of(model, PADDED)()
        return torch.autograd.grad(output.logits.square().sum(), output.hidden_states[1])

    assert like_stock(run, ROUNDS_ACTIVATIONS).shared_tokens == 17


def test_8_bit_layers_with_16_bit_weights(checkpoints):
    model = checkpoints.load("int8")
    model.model.layers[0].mlp.up_proj.state.has_fp16_weights = True
    assert like_stock(logits_of(model, PADDED), ROUNDS_ACTIVATIONS).shared_tokens == 0
    assert fallbacks("compact") == {("quantised", "llm_int8_has_fp16_weight")}


def test_scales_along_another_axis(checkpoints):
    model = checkpoints.load("ao int8 by token")
    activations = model.model.layers[0].mlp.up_proj.weight.act_quant_kwargs
    activations.granularity = type(activations.granularity)(dim=0)
    assert why_not_known(model.model, "reshape", drops_tokens=False)[:2] == ("quantised", "granularity")


def test_a_replaced_matmul(checkpoints, monkeypatch):
    model, bitsandbytes = checkpoints.load("nf4"), pytest.importorskip("bitsandbytes")
    matmul = bitsandbytes.matmul_4bit
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda x, *args, **more: matmul(x - x.mean(), *args, **more))
    assert like_stock(logits_of(model, PADDED)).shared_tokens == 0
    assert fallbacks("compact") == {("replaced", "matmul_4bit")}


@pytest.mark.parametrize("name", ["nf4", "ct int4", *map(on_demand, ["int8 with outliers", "ao int8"])])
def test_the_fusions_around_the_layers_run(checkpoints, name):
    def calls():
        totals = dict.fromkeys(["norm_rotary_qk", "swiglu", "add_rms_norm"], 0)
        return {op: sum(kernel.calls for kernel in accel.status().kernels if kernel.op == op) for op in totals}

    model = checkpoints.load(name)
    accel.patch_all(strict=True)
    before = calls()
    logits_of(model, PADDED)()
    assert {op: count - before[op] for op, count in calls().items()} == dict.fromkeys(before, 2)
