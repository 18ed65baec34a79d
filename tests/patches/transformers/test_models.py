"""Whole patched models against stock, on every backend."""

import copy
import importlib
import io
from collections import Counter
from types import SimpleNamespace

import family_models
import pytest
import torch
from family_models import BY_TYPE, patch_names

import accel
from accel._dispatch._accuracy import Error, full_fp32, relative_error
from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from accel._splicing import _patching
from helpers import assert_close, fallbacks, is_too_old_for, kernel_calls

CPU = SimpleNamespace(backend="cpu")
each_family = pytest.mark.parametrize("model_type", MODEL_TYPES)


@pytest.fixture
def without_tf32(target):
    with full_fp32(torch.device(target.device)):
        yield


def build(model_type, target, dtype=torch.float32):
    model = tiny_model.build(model_type).to(dtype)
    if dtype == torch.float64:
        model.set_attn_implementation("sdpa")  # stock's eager attention gives NaN for padding in float64
        model.config.text_config._experts_implementation = "eager"  # and grouped_mm has no float64
    return model.to("cpu" if dtype == torch.float64 else target.device)


def one_forward(model_type, target):
    """Two layers, of which the MoE model has one dense, and two vision blocks for each of two media."""
    mlps = 1 if model_type.endswith("moe") else 2
    calls = Counter(rms_norm=3, add_rms_norm=2, norm_rotary_qk=2, add_layer_norm=4)
    return calls + Counter(
        {"rotary_mul": 8, "linear_swiglu": mlps} if target.backend == "npu" else {"rotary_qk": 4, "swiglu": mlps}
    )


def in_layers(calls):
    """Without the ops that have tests of their own."""
    elsewhere = ("cross_entropy", "experts", "routing_weights", "linear", "attention", "varlen_attention")
    return Counter({op: n for op, n in calls.items() if op not in elsewhere})


def assert_identical(values, expected):
    assert values.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(values[name], expected[name])] == []


@each_family
def test_fp32_training_and_generation(target, without_tf32, model_type):
    model, batch = build(model_type, target), tiny_model.batch(target.device)
    stock = tiny_model.train_and_generate(model, batch)
    assert len(stock) == 4 + len(list(model.parameters()))

    accel.patch_all(strict=True)
    built_before, built_after = model, build(model_type, target)
    with kernel_calls(target.backend) as calls:
        tiny_model.train(built_before, batch)
    assert in_layers(calls) == one_forward(model_type, target)
    assert_close(tiny_model.train_and_generate(built_after, batch), stock, 1e-4)
    # The NPU's attention for decoding takes no fp32.
    is_refused = target.backend == "npu" or is_too_old_for("decode_attention", target.device)
    assert fallbacks() == ({("unsupported", f"the {target.backend} kernel")} if is_refused else set())
    if target.backend == "npu":
        assert {each.name for each in accel.status().fallbacks} == {"decode_attention"}


@pytest.mark.cuda_ci
@each_family
def test_bf16_is_no_worse_than_stock_against_float64(target, model_type):
    model, batch = build(model_type, target, torch.bfloat16), tiny_model.batch(target.device)
    exact = build(model_type, target, torch.float64)
    exact.load_state_dict({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    truth, stock = tiny_model.train(exact, tiny_model.batch()), tiny_model.train(model, batch)

    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        patched = tiny_model.train(model, batch)
    assert in_layers(calls) == one_forward(model_type, target)
    # The loss alone is one number, whose error is a matter of luck.
    for kind in (
        "logits",
        "gradient of model.visual",
        "gradient of model.language_model",
        "gradient of lm_head",
    ):
        ours, theirs, true = (
            torch.cat([tensor.cpu().flatten() for name, tensor in results.items() if name.startswith(kind)])
            for results in (patched, stock, truth)
        )
        # In so small a model, the ratio of the two errors scatters by 4% with the weights and the CPU.
        Error(kind, relative_error(ours, true), relative_error(theirs, true), margin=1.15).require_no_worse()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_stays_on(target, without_tf32, reentrant):
    model, batch = build("qwen3_vl", target), tiny_model.batch(target.device)
    stock = tiny_model.train(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(tiny_model.train(model, batch), stock, 1e-4)
    assert calls["swiglu"] + calls["linear_swiglu"] == 4, "two layers, each computed twice"


def test_autocast_with_fp32_weights(target):
    model, batch = build("qwen3_vl", target), tiny_model.batch(target.device)

    def logits():
        with torch.autocast(torch.device(target.device).type, torch.bfloat16):
            return model(**batch).logits[batch["attention_mask"].bool()]

    stock = logits()
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(logits(), stock, 2e-2)
    # The tower's sum is in bf16 and its weight in fp32, a mix that the NPU's operator does not take.
    refused = Counter(add_layer_norm=4 * (target.backend == "npu"))
    assert in_layers(calls) == one_forward("qwen3_vl", target) - refused


@each_family
def test_unpatching_restores_stock_bit_for_bit(model_type):
    model, batch = tiny_model.build(model_type), tiny_model.batch()
    module = importlib.import_module(type(model).__module__)
    stock, attributes = tiny_model.train_and_generate(model, batch), dict(vars(module))
    for _ in range(2):
        accel.patch_all(strict=True)
    assert not torch.equal(tiny_model.train(model, batch)["logits"], stock["logits"])
    assert all(vars(module)[name] is value for name, value in attributes.items() if "_accel_" not in name)
    for _ in range(2):
        accel.unpatch_all()
    with kernel_calls("cpu") as calls:
        assert_identical(tiny_model.train_and_generate(model, batch), stock)
    assert not calls


def test_float64_is_left_to_stock():
    model, batch = tiny_model.build().double(), tiny_model.batch()
    model.set_attn_implementation("sdpa")
    stock = tiny_model.train(model, batch)
    accel.patch_all(strict=True)
    patched = tiny_model.train(model, batch)
    assert torch.equal(patched["logits"], stock["logits"])
    assert fallbacks("text_norm") == {("dtype", "the input")}


@each_family
def test_cos_and_sin_are_built_once_per_forward_and_nothing_is_kept(model_type):
    model, batch = tiny_model.build(model_type), tiny_model.batch()
    accel.patch_all(strict=True)
    text, built, used = model.model.language_model, [], []
    text.rotary_emb.register_forward_hook(lambda module, args, tables: built.append(tables))
    for layer in text.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: used.append(kwargs["position_embeddings"]), with_kwargs=True
        )
    first = tiny_model.train(model, batch)
    assert len(built) == 1
    assert [tables[0] is built[0][0] for tables in used] == [True, True]

    # The same shapes at other positions, and under inference mode, in between.
    with torch.inference_mode():
        model(input_ids=batch["input_ids"] % 200, position_ids=torch.arange(100, 118).expand(3, 2, -1))
    assert_identical(tiny_model.train(model, batch), first)


def test_sampling_several_sequences_and_beams():
    model, batch = tiny_model.build(), tiny_model.batch()
    model.set_attn_implementation("sdpa")
    batch = {
        name: tensor[:1] if name in ("input_ids", "attention_mask", "mm_token_type_ids") else tensor
        for name, tensor in batch.items()
        if "video" not in name
    }

    def generate(**options):
        torch.manual_seed(0)
        output = model.generate(**batch, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options)
        return output.sequences, torch.stack(output.logits)

    modes = [{"do_sample": True, "num_return_sequences": 3}, {"num_beams": 3}]
    stock = [generate(**mode) for mode in modes]
    accel.patch_all(strict=True)
    assert_close([generate(**mode) for mode in modes], stock, 1e-4)


def test_copies_and_pickles_hold_nothing_of_accel():
    model, batch = tiny_model.build(), tiny_model.batch()
    accel.patch_all(strict=True)
    layer = model.model.language_model.layers[0]
    with io.BytesIO() as file:
        torch.save(layer, file)
        assert b"accel" not in file.getvalue()
    assert_identical(tiny_model.train(copy.deepcopy(model), batch), tiny_model.train(model, batch))


def test_lora_adapters_run_and_learn():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj", "q_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(tiny_model.build(), config), tiny_model.batch()
    stock = tiny_model.train(model, batch)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(tiny_model.train(model, batch), stock, 1e-4)
    assert in_layers(calls) == one_forward("qwen3_vl", CPU) + Counter(swiglu=2)  # the backward rebuilds the product


def test_a_model_that_accelerate_has_already_offloaded_is_reached():
    accelerate = pytest.importorskip("accelerate")
    model, batch = tiny_model.build(), tiny_model.batch()
    for layer in model.model.language_model.layers:
        accelerate.cpu_offload(layer, torch.device("cpu"))
    stock = model(**batch).logits
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(model(**batch).logits, stock, 1e-4)
    # A norm's weight is not there until accelerate's hook has run, so no fusion may go around its call.
    assert in_layers(calls) == {"rms_norm": 9, "swiglu": 2, "rotary_qk": 6, "add_layer_norm": 4}


@pytest.mark.parametrize("name", [name for name in BY_TYPE["qwen3_vl"].patches if name in patch_names()])
def test_each_patch_can_be_skipped_and_the_others_are_right_without_it(stock_run, name):
    model, batch, stock = stock_run
    status = accel.patch_all(skip=name, strict=True)
    assert {(p.state, p.cause) for p in status.patches if p.name == name} == {("skipped", "switched off")}
    assert_close(tiny_model.train(model, batch), stock, 1e-4)


def test_with_every_patch_skipped_stock_runs(stock_run):
    model, batch, stock = stock_run
    others = {"decode_graph", "stop_check", "decode_casts", "lora", "sampling", "processor", "speculation"}
    accel.patch_all(skip=patch_names() | others)
    with kernel_calls("cpu") as calls:
        assert_identical(tiny_model.train(model, batch), stock)
    assert not calls
    applied = {patch.name for patch in _patching.applied()} - {"compressed_tensors"}  # which another test may import
    assert applied == {"checkpointing", "closed_blocks", "status"}


@pytest.fixture(scope="module")
def stock_run():
    model, batch = family_models.build("qwen3_vl"), tiny_model.batch()
    return model, batch, tiny_model.train(model, batch)


@pytest.mark.on_demand
@pytest.mark.parametrize(
    ("model_type", "backend"), [("qwen3_vl", "inductor"), ("qwen2_5_vl", "aot_eager"), ("llama", "aot_eager")]
)
def test_generating_with_a_static_cache_and_compiled_steps(model_type, backend):
    model, batch = family_models.build(model_type), family_models.batch(model_type)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    compiled = pytest.importorskip("transformers").CompileConfig(fullgraph=True, backend=backend, mode=None)
    compiled._compile_all_devices = True
    stock = model.generate(**batch, **options, cache_implementation="static", disable_compile=True)
    accel.patch_all(strict=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with kernel_calls("cpu") as calls:
        patched = model.generate(**batch, **options, cache_implementation="static", compile_config=compiled)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert torch.equal(patched.sequences, stock.sequences)
    assert_close(patched.logits, stock.logits, 1e-4)
    assert calls["swiglu"] >= 8, "two layers, in each of four steps"
