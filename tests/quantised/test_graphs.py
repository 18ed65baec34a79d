"""Quantised layers are replayed with their own kernels, or stay eager without a failed capture."""

import copy

import family_models
import pytest
import torch

import accel
from accel._graph import graphs_for
from accel.patches.transformers.generate.guards import why_not_replayable
from accel.patches.transformers.snapshot import Snapshot
from generation import assert_same, at_token, decoding, follow, generate, text_batch, with_lora
from helpers import assert_close, fallbacks, on_demand
from quantised_models import as_without_avx512

TOKENS = 16
IN_BF16 = ("ao int4", "ao fp8 by token")  # which is all that they take


@pytest.fixture
def device(target):
    if target.backend not in ("cpu", "cuda") or target.backend != torch.device(target.device).type:
        pytest.skip("the libraries have no kernels there")
    if not graphs_for(target.backend):
        pytest.skip("the backend has no graphs")
    return target.device


def load(checkpoints, name, device):
    return checkpoints.load(name, device, torch.bfloat16 if name in IN_BF16 else torch.float32)


def like_stock(new_model, change=None):
    """Generates with stock and then patched, where `change(model)` comes in the middle. Returns the totals."""

    def run(model, processors):
        changing = at_token(TOKENS - 4, lambda: change(model))["logits_processor"] if change else []
        return generate(model, text_batch(model.device), TOKENS, logits_processor=changing + processors)

    stock = run(new_model(), [])
    accel.patch_all(skip=["cuda"], strict=True)  # the CUDA rig is slow to interpret Triton
    model = new_model()
    with decoding() as totals:
        output = run(model, follow(stock)["logits_processor"])
    # A difference in the last bit of an activation can move it to the next of its levels.
    assert_same(output, stock, 5e-2 if model.dtype == torch.bfloat16 else 1e-2)
    return totals


def assert_replayed(totals):
    assert not fallbacks("decode_graph") | fallbacks("generate")
    assert totals.captures == 1
    assert totals.replayed_steps >= TOKENS // 2


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("nf4", marks=pytest.mark.cuda_ci),
        "ct int4",
        *map(on_demand, ["int8", "ao int8"]),
        *map(on_demand, ["nested fp4", "ao fp8", "ao intx", "ao int4", "ao intx by token"]),
        *map(on_demand, ["ao fp8 by token", "ao fp8 by tensor"]),
    ],
)
def test_replay(checkpoints, device, name):
    assert_replayed(like_stock(lambda: load(checkpoints, name, device)))


@pytest.mark.parametrize(
    ("name", "use_dora"),
    [("nf4", False), on_demand("int8", False), on_demand("ao int8", False), on_demand("nf4", True)],
)
def test_adapters(checkpoints, device, name, use_dora):
    totals = like_stock(lambda: with_lora(load(checkpoints, name, device), use_dora=use_dora))
    if use_dora and device == "cpu":
        assert fallbacks("decode_graph") == {("quantised", "DoRA")}
    else:
        assert_replayed(totals)


@pytest.mark.on_demand
def test_qlora_with_enough_rows_to_expand_the_weights(checkpoints, device):
    model, batch = with_lora(load(checkpoints, "nf4", device)), {"input_ids": torch.arange(64).view(32, 2).to(device)}
    stock = generate(model, batch, TOKENS)
    accel.patch_all(skip=["cuda"], strict=True)
    with decoding() as totals:
        assert_same(generate(model, batch, TOKENS), stock)
    assert_replayed(totals)


@pytest.mark.parametrize(("name", "leaves"), [("nf4", True), ("int8 with outliers", False)])
def test_finished_rows_leave_a_step_unless_the_others_depend_on_them(checkpoints, name, leaves):
    model, batch = checkpoints.load(name), {"input_ids": torch.arange(12).view(4, 3)}

    def all_but_the_first_row(ids, scores):
        return torch.arange(len(ids)) > 0

    stock = generate(model, batch, TOKENS, stopping_criteria=[all_but_the_first_row])
    accel.patch_all(compact=True, strict=True)
    with decoding() as totals:
        output = generate(model, batch, TOKENS, stopping_criteria=[all_but_the_first_row], **follow(stock))
    assert_close(torch.stack(output.logits)[:, 0], torch.stack(stock.logits)[:, 0], 1e-2)
    assert bool(totals.finished_row_steps) == leaves
    assert fallbacks("compact") == (set() if leaves else {("quantised", "llm_int8_threshold")})


def test_weights_that_are_repacked_for_avx512(checkpoints):
    """bitsandbytes does that in a layer's first call, on a CPU that has the instructions."""
    model, functional = checkpoints.load("nf4"), pytest.importorskip("bitsandbytes.functional")
    weight, snapshot = model.model.layers[0].mlp.up_proj.weight, Snapshot(model, model.device)
    weight.data, _ = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    assert not snapshot.holds()
    assert why_not_replayable(model.model)[:2] == ("quantised", "bitsandbytes' AVX-512 kernel")


@pytest.mark.on_demand
def test_qlora_as_a_trainer_sets_it_up(checkpoints, device, tmp_path):
    """From a checkpoint that is saved in 4 bits, with images, fp32 adapters and norms, and autocast."""
    peft = pytest.importorskip("peft")
    saved = checkpoints.load("nested fp4", device, torch.bfloat16, "qwen3_vl")
    saved.save_pretrained(tmp_path)
    model = as_without_avx512(type(saved).from_pretrained(tmp_path, device_map=device, use_kernels=False))
    model, batch = with_lora(peft.prepare_model_for_kbit_training(model)), family_models.batch("qwen3_vl", device)
    with torch.autocast(model.device.type, torch.bfloat16):
        stock = generate(model, batch, TOKENS)
        accel.patch_all(compact=True, skip=["cuda"], strict=True)
        with decoding() as totals:
            assert_same(generate(model, batch, TOKENS, **follow(stock)), stock, 5e-2)
    assert_replayed(totals)
    assert not fallbacks("compact")


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("int8 with outliers", "llm_int8_threshold"),
        on_demand("ao int8 by token", "torchao's int8 matmul"),
        on_demand("ct fp8 by token", "compressed-tensors"),
    ],
)
def test_a_layer_that_involves_the_host_stays_eager(checkpoints, device, caplog, name, subject):
    totals = like_stock(lambda: load(checkpoints, name, device))
    if (name, device) == ("ao int8 by token", "cpu"):  # where torchao has another matmul
        return assert_replayed(totals)
    assert (totals.captures, totals.eager_steps) == (0, TOKENS - 1)
    assert fallbacks("decode_graph") == {("quantised", subject)}
    assert "without a graph" not in caplog.text


def scaled(owner, name):
    setattr(owner, name, getattr(owner, name) * 4)


def swap_the_weight(layer):
    other = copy.deepcopy(layer.weight)
    scaled(other, "scale")
    torch.utils.swap_tensors(layer.weight, other)


def replace_the_state(layer):
    layer.weight.quant_state = copy.deepcopy(layer.weight.quant_state)
    scaled(layer.weight.quant_state, "absmax")


def round_the_input(layer):
    scheme = layer.quantization_scheme
    scheme.input_activations = type(scheme.weights)(num_bits=2, strategy="token", dynamic=True)


CHANGES = {
    "absmax": ("nf4", lambda layer: scaled(layer.weight.quant_state, "absmax")),
    "SCB": ("int8", lambda layer: scaled(layer.state, "SCB")),
    "scale": ("ao int8", lambda layer: scaled(layer.weight, "scale")),
    "quant_state": ("nf4", replace_the_state),
    "nested absmax": ("nested fp4", lambda layer: scaled(layer.weight.quant_state.state2, "absmax")),
    "threshold": ("int8", lambda layer: setattr(layer.state, "threshold", 0.01)),
    "swap": ("ao int8", swap_the_weight),
    "scheme": ("ct int4", round_the_input),
}


@pytest.mark.parametrize("what", [*list(CHANGES)[:3], *map(on_demand, list(CHANGES)[3:])])
def test_state_that_is_replaced_in_the_middle_of_a_call(checkpoints, device, what):
    name, change = CHANGES[what]
    totals = like_stock(
        lambda: load(checkpoints, name, device), lambda model: change(model.model.layers[0].mlp.down_proj)
    )
    assert totals.replayed_steps
    assert fallbacks("decode_graph") == {("replaced", "the model")}


@pytest.mark.on_demand
def test_scales_that_change_in_place_are_read_anew(checkpoints, device):
    def change(model):
        model.model.layers[0].mlp.down_proj.weight.quant_state.absmax.mul_(4)

    assert_replayed(like_stock(lambda: load(checkpoints, "nf4", device), change))


needs_fp8 = pytest.mark.skipif("not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0)")


@needs_fp8
@pytest.mark.rig("cuda")
@pytest.mark.on_demand
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_compressed_tensors_with_its_fp8_kernel(checkpoints):
    transformers = pytest.importorskip("transformers", "5.27")
    pytest.importorskip("compressed_tensors")
    config = transformers.CompressedTensorsConfig(use_optimized_inference=True)
    options = {"dtype": torch.bfloat16, "quantization_config": config}
    assert_replayed(like_stock(lambda: checkpoints.load("ct fp8 by token", "cuda", **options)))
    assert not fallbacks("packed_weights")


@needs_fp8
@pytest.mark.rig("cuda")
@pytest.mark.on_demand
def test_the_guards_of_transformers_fp8(checkpoints):
    """Its kernels come from the Hub, so no step is taken."""
    accel.patch_all(skip=["cuda"], strict=True)
    model = checkpoints.load("fp8", "cuda", model_type="qwen3_moe")
    assert {"FP8Linear", "FP8Experts"} <= {type(module).__name__ for module in model.modules()}
    assert why_not_replayable(model.model) is None
    model.config._experts_implementation = "eager"
    assert why_not_replayable(model.model)[:2] == ("quantised", "experts_implementation")
    assert not fallbacks("packed_weights")
