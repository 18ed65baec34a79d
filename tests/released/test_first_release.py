"""What the first release made public keeps working. `programs/` has the code of its docs, unchanged."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedModel

import accel
from accel._cli import main
from accel._models import tiny_model
from helpers import assert_close, kernel_calls
from snippets import parse_shell, run_snippets, snippets, with_its_rig

HERE = Path(__file__).parent
PAGES = sorted((HERE / "programs").glob("*.md"))
NAMES = {
    "accel": """
        patch_all unpatch_all status Status token_logprobs vllm_weights ops flops batching parallel plugin Backend
        Kernel Patch hookimpl
    """,
    "accel.ops": "rms_norm swiglu rotary_mul",
    "accel.flops": "count Flops peak_tflops mfu MFUCallback",
    "accel.batching": "TokenBudgetSampler Collator pack position_ids",
    "accel.parallel": "share_vision all_reduce_gradients offload_activations",
    "accel.plugin": """
        hookimpl Backend Kernel saves planned Needs Gradients Unavailable NoGain ForNow is_plain is_capturing
        refuse_second_derivative sample_by_sample matmul_into Op register_op find_op dispatch is_offered Patch splice
        Bypassed is_bare
    """,
    "accel.ops.layouts": """
        Rows allocator NormLayout NormGradLayout RotaryLayout NormRotaryLayout NormKernels norm_rotary_kernel
        row_bucket LORA_KERNEL Routing GroupedMatmul
    """,
}
SIGNATURES = {
    "Backend": "(name, device_type, load)",
    "Kernel": "(op, forward, backward=None, *, refuses=None, composite=False)",
    "Patch": "(name, module, apply, *, ops=())",
    "Status": "(patches, backends, kernels, fallbacks, broken_plugins)",
    "patch_all": "(*, only=(), skip=(), fused_loss=False, mixed_batches=False, strict=False)",
    "status": "()",
    "token_logprobs": "(model, *, labels, temperature=1.0, entropy=False, **batch)",
    "unpatch_all": "()",
    "ops.rms_norm": "(x, weight, eps)",
    "ops.rotary_mul": "(x, cos, sin)",
    "ops.swiglu": "(gate, up)",
    "flops.Flops": "(*, text_linear, text_attention, lm_head, vision_linear, vision_attention, "
    "audio_linear=0, audio_attention=0)",
    "flops.MFUCallback": "(*, peak_tflops=None)",
    "flops.count": "(config, seq_lens, image_grid_thw=None, video_grid_thw=None, *, audio_lengths=None, "
    "labelled_tokens=None, backward=True, frozen_vision=False, frozen_audio=False, frozen_text=False)",
    "flops.mfu": "(flops, seconds, *, peak_tflops, devices=1)",
    "flops.peak_tflops": "(device)",
    "batching.Collator": "(config, processor, *, answers_only=True, max_length=None, fixed_length=False)",
    "batching.TokenBudgetSampler": "(lengths, budget, *, patches=None, config=None, ranks=1, rank=None, seed=0)",
    "batching.pack": "(samples, config)",
    "batching.position_ids": "(config, batch)",
    "parallel.share_vision": "(model, batch, group=None)",
}
PATCHES = """
    attention compact decode_graph deepstack experts fused_loss generate linear lora loss mixed_batches
    packed_attention position_ids text_add_norm text_mlp text_norm text_norm_rotary text_rotary vision_add_norm
    vision_add_rms_norm vision_attention vision_grids vision_mlp vision_patch_embed vision_rotary vllm_cos_sin
    vllm_mlp vllm_norm vllm_norm_rotary vllm_rotary vllm_vision
"""
OPS = """
    add_layer_norm add_rms_norm add_zero_centred_rms_norm attention cross_entropy decode_attention dropout_mask
    experts gated_rms_norm linear linear_gelu linear_qkv linear_swiglu lora_down lora_down_grad lora_linear
    norm_rotary_qk prefix_attention rms_norm rotary_mul rotary_qk swiglu varlen_attention zero_centred_norm_rotary_qk
    zero_centred_rms_norm
"""
FIELDS = {
    "patches": ["name", "module", "state", "reason"],
    "backends": ["name", "device_type", "state", "reason"],
    "kernels": ["op", "device", "backend", "state", "calls", "reason"],
    "fallbacks": ["name", "device", "reason"],
    "broken_plugins": ["name", "reason"],
}
# The options that its docs give in prose.
COMMANDS = [
    "demo --model m --image i.png --prompt text --device cpu --dtype bf16 --max-new-tokens 3",
    "doctor --diff",
    "doctor --json",
    "check --device cpu",
    "run --only a,b --skip c --fused-loss --mixed-batches --compact --strict --quiet --report r -m module",
    "convert-experts --to per-expert --from stacked-in-out a b",
    "bench ops models loss experts counts batching trained vllm --device cpu --model 8B --layers 1 --vocab 99 --full",
    "bench --tokens 1,2 --dtype fp16 --rounds 2 --time-limit 9 --peak-tflops 9 --out a.json --profile",
    "bench --baselines compiled,accel --cases group,lora",
]


def pages_with(language):
    return [page for page in PAGES if language in dict(snippets(page))]


@pytest.mark.parametrize("page", list(map(with_its_rig, pages_with("python"))))
def test_its_programs_run(page, tmp_path, monkeypatch):
    if not hasattr(PreTrainedModel, "activation_checkpointing_enable"):  # its docs give transformers 4 the other name
        method = PreTrainedModel.gradient_checkpointing_enable
        monkeypatch.setattr(PreTrainedModel, "activation_checkpointing_enable", method, raising=False)
    run_snippets(page, tmp_path)


@pytest.mark.parametrize("page", pages_with("sh"), ids=lambda page: page.name)
def test_its_command_lines_parse(page):
    for language, code in snippets(page):
        if language == "sh":
            parse_shell(code)


@pytest.mark.parametrize("module", NAMES)
def test_its_names_are_still_public(module):
    found = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if name not in found.__all__ or not hasattr(found, name)] == []


def parameters(function):
    """As in a signature, without the annotations."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_what_it_took(name):
    module, _, attribute = f"accel.{name}".rpartition(".")
    now, then = parameters(getattr(importlib.import_module(module), attribute)), SIGNATURES[name]
    added = now.removeprefix(then[:-1])
    assert added == ")" or (added.startswith(", ") and added.count("=") == added.count(", ") - added.count(", *"))


def test_names_can_still_be_chosen_and_skipped(monkeypatch):
    names = [*PATCHES.split(), *OPS.split(), "cpu", "cuda", "npu"]
    accel.patch_all(only=names, skip=names)
    monkeypatch.setenv("ACCEL_SKIP", "text_norm")
    assert {p.state for p in accel.patch_all().patches if p.name == "text_norm"} == {"skipped"}
    monkeypatch.setenv("ACCEL_DISABLE", "1")
    assert {p.state for p in accel.patch_all().patches} == {"skipped"}
    monkeypatch.setenv("ACCEL_VLLM", "force")
    accel.patch_all()


def test_status_keeps_its_fields_and_states(add_plugin):
    add_plugin(accel.Backend("cpu", "cpu", list), name="broken")
    tiny_model.build()
    accel.patch_all(skip="swiglu")
    accel.ops.rms_norm(torch.ones(2, 8), torch.ones(8), 1e-6)
    accel.ops.swiglu(torch.ones(8), torch.ones(8))
    status = accel.status()
    assert [field.name for field in dataclasses.fields(status)][: len(FIELDS)] == list(FIELDS)
    for name, fields in FIELDS.items():
        assert list(dataclasses.asdict(getattr(status, name)[0]))[: len(fields)] == fields
    assert {p.state for p in status.patches} == {"pending", "applied", "skipped"}
    assert {"active", "off"} <= {k.state for k in status.kernels} <= {"unchecked", "active", "off"}
    assert {b.state for b in status.backends} <= {"pending", "available", "unavailable", "skipped"}


def test_its_example_backend_trains_a_model(add_plugin, tmp_path):
    model, batch = tiny_model.build(), tiny_model.batch()
    stock = tiny_model.train(model, batch)
    add_plugin(*run_snippets(HERE / "programs/backends.md", tmp_path)["accel_backends"]())
    accel.patch_all(only="mine", strict=True)
    with kernel_calls("mine") as calls:
        assert_close(tiny_model.train(model, batch), stock, 1e-4)
    assert calls.keys() == {"swiglu"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_line_is_still_understood(monkeypatch, command):
    monkeypatch.setattr(f"accel._cli.{command.split()[0].replace('-', '_')}.run", lambda options: 7)
    assert main(command.split()) == 7


def test_its_result_files_open(tmp_path, capsys):
    file = tmp_path / "first_results.json"
    file.write_bytes((HERE / file.name).read_bytes())
    assert main(["bench", "--report", str(file)]) == 0
    assert "loss, a quarter labelled" in capsys.readouterr().out
    assert main(["bench", "--compare", str(file), str(file)]) == 0
