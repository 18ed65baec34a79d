import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import accel
from accel import Backend, Kernel, Patch
from accel._registry._discovery import registry
from helpers import fallbacks, kernel_calls, run_python


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A PYTHONPATH on which pip has installed the example plugin."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[1] / "plugin", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])


def test_an_installed_plugin_serves_a_model_and_a_broken_one_is_reported(installed):
    code = """
        import accel, torch
        from accel._models import tiny_model

        model, batch = tiny_model.build(), tiny_model.batch()
        stock = tiny_model.train(model, batch)
        accel.patch_all(strict=True)
        torch.testing.assert_close(tiny_model.train(model, batch), stock)

        import example_model
        mlp, x = example_model.MLP(64), torch.randn(5, 64, requires_grad=True)
        step = lambda run: torch.autograd.grad(run(x).square().sum(), [x, *mlp.parameters()])
        fused = step(mlp), step(torch.compile(mlp, backend="aot_eager", fullgraph=True))
        with mlp.activation.register_forward_hook(lambda *_: None):
            torch.testing.assert_close(fused, (step(mlp),) * 2)
        status = accel.status()
        assert [(f.name, f.cause, f.subject) for f in status.fallbacks] == [("example_mlp", "hooked", "GELU")]
        accel.patch_all(skip="example_mlp")
        mlp(x)
        on_the_cpu = [k for k in accel.status().kernels if k.backend in ("example", "cpu")]
        print([(k.name, k.backend, k.calls) for k in on_the_cpu if k.op in ("swiglu", "example_geglu")])
        print([(p.name, p.reason) for p in status.broken_plugins])
    """
    out, err = run_python(code, PYTHONPATH=installed)
    assert out.splitlines()[-2:] == [
        str([("swiglu_forward", "example", 2), ("swiglu_forward", "cpu", 0), ("geglu_forward", "example", 2)]),
        str([("broken", "ImportError: libvendor.so is missing")]),
    ]
    assert err.count("plugin broken is skipped") == 1


def test_its_opt_in_patch_is_asked_for_like_a_built_in_one(installed, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import accel, example_model, torch\nprint(example_model.MLP(8)(torch.randn(2, 8)).dtype)")
    code = f"""
        import subprocess, sys, os, accel, example_model, torch

        mlp, x = example_model.MLP(8), torch.randn(2, 8)
        accel.patch_all()
        print(mlp(x).dtype, bool(accel.status().advice))
        accel.patch_all(example_bf16=True)
        print(mlp(x).dtype, bool(accel.status().advice), flush=True)
        subprocess.run([sys.executable, "-m", "accel", "run", "--example-bf16", {str(script)!r}], check=True)
        accel.unpatch_all()
        os.environ["ACCEL_OPTIONS"] = "example_bf16"
        import accel.auto
        print(mlp(x).dtype)
    """
    out, _ = run_python(code, PYTHONPATH=installed)
    assert out.splitlines() == ["torch.float32 True", "torch.bfloat16 False", "torch.bfloat16", "torch.bfloat16"]


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="a device cannot be defined in Python")
def test_generate_is_replayed_on_the_plugins_own_device_type(installed):
    code = """
        import accel, example_device, family_models, torch

        def generate(device):
            model = family_models.build("qwen3_vl").to(device)
            torch.manual_seed(0)
            inputs = family_models.batch("qwen3_vl", device)
            return model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=True).tolist()

        stock = generate("cpu")
        accel.patch_all(strict=True)
        assert generate("example") == stock
        totals = accel.status().decoding
        print(totals.eager_steps, totals.captures, totals.replayed_steps)
    """
    assert run_python(code, PYTHONPATH=installed)[0].split() == ["3", "1", "12"]


def test_a_backend_with_rotary_mul_alone_serves_q_and_k(add_plugin):
    from accel._models import tiny_model
    from accel._registry._op import OPS

    add_plugin(Backend("new", "cpu", lambda: [Kernel("rotary_mul", OPS["rotary_mul"].reference, composite=True)]))
    accel.patch_all(only="new")
    with kernel_calls("new") as calls:
        tiny_model.build()(**tiny_model.batch())
    assert calls == {"rotary_mul": 12}


def hooks(**functions):
    return SimpleNamespace(**{name: accel.hookimpl(function) for name, function in functions.items()})


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (hooks(), "no function marked with accel.hookimpl"),
        (hooks(accel_backend=lambda: []), "unknown hook 'accel_backend'"),
        (hooks(accel_backends=lambda: 1 / 0), "ZeroDivisionError"),
        (hooks(accel_backends=lambda: ["cpu"]), "not an accel.Backend"),
        (hooks(accel_backends=lambda: [Backend("cpu", "cpu", list)]), "'cpu' is taken"),
        (hooks(accel_patches=lambda: [Patch("p", "m", id, ops=("gelu",))]), "unknown op, 'gelu'"),
        (hooks(accel_patches=lambda: [Patch("my-option", "m", id, opt_in=True)]), "'my-option' needs another name"),
    ],
)
def test_a_faulty_plugin_is_reported_and_skipped(add_plugin, plugin, reason):
    before = accel.status()
    registry().add_plugin("faulty", lambda: plugin)
    after = accel.status()
    assert (after.backends, after.patches) == (before.backends, before.patches)
    assert reason in after.broken_plugins[0].reason


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: __import__("vendor_sdk"), "No module named 'vendor_sdk'"),
        (lambda: [Kernel("gelu", id)], "unknown op"),
    ],
)
def test_a_backend_that_fails_to_load_is_passed_over(add_plugin, load, reason):
    add_plugin(Backend("new", "cpu", load))
    with kernel_calls("cpu") as calls:
        accel.ops.swiglu(torch.ones(8), torch.ones(8))
    assert calls == {"swiglu": 1}
    assert reason in accel.status().backends[0].reason
    assert fallbacks() == {("failed", "the new backend")}


def test_strict_raises_when_a_pending_patch_fails(add_plugin, tmp_path, monkeypatch):
    (tmp_path / "late_model.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    add_plugin(Patch("late", "late_model", lambda module: module.missing))
    assert accel.patch_all(strict=True).patches[0].state == "pending"
    with pytest.raises(RuntimeError, match="patch late cannot be applied to late_model"):
        import late_model  # noqa: F401
    assert accel.status().patches[0].state == "skipped"


def test_strict_raises_for_a_broken_built_in_plugin(add_plugin):
    registry().add_plugin("theirs", lambda: 1 / 0)
    accel.patch_all(strict=True)
    registry().add_plugin("accel.backends.new", lambda: 1 / 0)
    accel.patch_all()
    with pytest.raises(RuntimeError, match=r"built-in plugin accel\.backends\.new is broken: ZeroDivisionError"):
        accel.patch_all(strict=True)


def test_an_option_that_prevents_a_hang_raises_if_it_cannot_be_applied(monkeypatch):
    from transformers.models.qwen3_vl import modeling_qwen3_vl

    monkeypatch.setattr(modeling_qwen3_vl.Qwen3VLModel, "forward", lambda self: None)
    before = accel.patch_all(compact=True)
    with pytest.raises(RuntimeError, match=r"mixed_batches cannot be applied.*Qwen3VLModel\.forward has been replaced"):
        accel.patch_all(mixed_batches=True)
    assert accel.status().patches == before.patches
