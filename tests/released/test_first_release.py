"""What the first release made public keeps working. `first_plugin.py` is its example plugin, as it was."""

import dataclasses
import importlib
import inspect
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

import accel
from accel._cli import main
from accel._dispatch._accuracy import maker
from accel._models import tiny_model
from accel._registry._op import OPS
from helpers import FUNCTIONS, assert_close, first_sample, kernel_calls

HERE = Path(__file__).parent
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
    deepstack experts fused_loss linear loss mixed_batches packed_attention position_ids text_add_norm text_mlp
    text_norm text_norm_rotary text_rotary vision_add_norm vision_add_rms_norm vision_attention vision_grids vision_mlp
    vision_patch_embed vision_rotary vllm_cos_sin vllm_mlp vllm_norm vllm_norm_rotary vllm_rotary
"""
# By op: how many incoming gradients its backward gets, then which of the forward's arguments, and how many
# gradients it returns. "sum" is the second result.
BACKWARDS = {
    "rms_norm": (1, [0, 1, 2], 2),
    "swiglu": (1, [0, 1], 2),
    "rotary_mul": (1, [1, 2], 1),
    "rotary_qk": (2, [2, 3, 4], 2),
    "add_rms_norm": (2, ["sum", 2, 3, 4], 2),
    "add_layer_norm": (2, ["sum", 2, 3, 4], 3),
    "norm_rotary_qk": (2, range(7), 4),
    "linear": (1, range(3), 3),
    "linear_swiglu": (1, range(3), 3),
    "varlen_attention": (1, range(7), 3),
    "cross_entropy": (1, range(4), 1),
    "experts": (1, range(5), 4),
}
FIELDS = {
    "patches": ["name", "module", "state", "reason"],
    "backends": ["name", "device_type", "state", "reason"],
    "kernels": ["op", "device", "backend", "state", "calls", "reason"],
    "fallbacks": ["name", "device", "reason"],
    "broken_plugins": ["name", "reason"],
}
COMMANDS = [
    "demo --model m --image i.png --prompt text --device cpu --dtype bf16 --max-new-tokens 3",
    "doctor --diff",
    "doctor --json",
    "check --device cpu",
    "run --only a,b --skip c --fused-loss --mixed-batches --strict -m module",
    "convert-experts --to per-expert --from stacked-in-out a b",
    "bench ops models loss experts counts batching trained vllm --device cpu --model 8B --layers 1 --vocab 99 --full",
    "bench --tokens 1,2 --dtype fp16 --rounds 2 --time-limit 9 --peak-tflops 9 --out a.json --profile",
    "bench --rivals stock,stock-fp32,stock-eager,pytorch,compiled,liger,liger-tuned,verl,accel,accel-fused",
    "bench --report a.json",
    "bench --compare a.json b.json",
]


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
    for name in [*PATCHES.split(), *BACKWARDS, "cpu", "cuda", "npu"]:
        accel.patch_all(only=name, skip=name)
    monkeypatch.setenv("ACCEL_SKIP", "text_norm")
    assert {p.reason for p in accel.patch_all().patches if p.name == "text_norm"} == {"named in ACCEL_SKIP"}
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


def test_its_example_plugin(add_plugin, monkeypatch):
    plugin = runpy.run_path(str(HERE / "first_plugin.py"))
    model, batch = tiny_model.build(), tiny_model.batch()
    stock, own_model = tiny_model.train(model, batch), types.SimpleNamespace(gate=None)
    monkeypatch.setitem(sys.modules, "example_model", own_model)
    (backend,) = plugin["accel_backends"]()
    add_plugin(backend, *plugin["accel_patches"]())
    accel.patch_all(only="example", strict=True)
    with kernel_calls("example") as calls:
        assert_close(tiny_model.train(model, batch), stock, 1e-4)
    assert calls.keys() == {"swiglu", "rotary_mul"}
    assert own_model.gate is accel.ops.swiglu


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_of_its_convention(add_plugin, name):
    op, (incoming, kept, returned) = OPS[name], BACKWARDS[name]

    def backward(*given, needs):
        assert (len(given), len(needs)) == (incoming + len(kept), returned)
        grad_outputs, saved = given[:incoming], list(given[incoming:])
        if kept[0] == "sum":
            saved.insert(0, torch.zeros_like(saved[0]))
        elif kept[0]:  # rotary is linear, so any point will do
            saved[:0] = grad_outputs
        first = int(kept[0] == "sum")
        leaves = [t.detach().requires_grad_() for t in saved[first : first + returned]]
        with torch.enable_grad():
            results = op.reference(*saved[:first], *leaves, *saved[first + returned :])
        return torch.autograd.grad(results, leaves, grad_outputs)

    def gradients(run):
        args = op.needing_gradients(first_sample(op, maker("cpu", torch.float32)))
        results = run(*args)
        return torch.autograd.grad(sum(t.sin().sum() for t in results), op.leaves(args))

    add_plugin(accel.Backend("mine", "cpu", lambda: [accel.Kernel(op=name, forward=op.reference, backward=backward)]))
    with kernel_calls("mine") as calls:
        assert_close(gradients(FUNCTIONS[name]), gradients(op.reference), 1e-4)
    assert calls == {name: 1}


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
