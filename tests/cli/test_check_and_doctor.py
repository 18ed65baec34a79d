import contextlib
import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

import accel
from accel._api._machine import dtype_name
from accel._cli import check, main
from accel._dispatch._accuracy import Disagreement
from accel._registry._op import FLOATS, OPS
from accel._splicing import _patching
from helpers import on_demand, slow_in_triton


@pytest.mark.parametrize("dtypes", [(torch.bfloat16,), on_demand(FLOATS)], ids=["bf16", "all"])
def test_check_passes(target, capsys, monkeypatch, dtypes):
    monkeypatch.setattr("accel._cli.check.FLOATS", dtypes)  # each costs its own builds
    assert main(["check", "--device", target.device]) == 0
    out = capsys.readouterr().out
    for op in accel.ops.__all__:
        for dtype in map(dtype_name, dtypes):
            assert re.search(rf"ok +{target.backend} {op} {dtype} +(\d+) of \1 inputs, forward and backward", out)
    assert len(re.findall(r"ok +tiny qwen3_vl", out)) == 2
    assert re.search(rf"torch +{re.escape(torch.__version__)}", out)


@pytest.mark.parametrize(
    ("forward", "complaint"),
    [
        (torch.mul, "switched off"),
        # Right on the first-use check's input, and wrong on one of the wider set.
        (lambda gate, up: OPS["swiglu"].reference(gate.clamp(max=50), up), "saturated gate"),
    ],
)
def test_check_fails_on_a_wrong_kernel(add_plugin, capsys, monkeypatch, forward, complaint):
    add_plugin(accel.Backend("wrong", "cpu", lambda: [accel.Kernel("swiglu", forward)]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    assert main(["check", "--device", "cpu"]) == 1
    assert re.search(rf"FAILED +wrong swiglu fp32 +{complaint}", capsys.readouterr().out)


@pytest.mark.rig("cuda")
@pytest.mark.parametrize("factor", [1, 1.001], ids=["right", "as wrong as TF32"])
def test_tf32_neither_fails_a_model_nor_hides_a_fault(monkeypatch, factor):
    from accel.patches.transformers import vision_tower

    project = vision_tower.project
    monkeypatch.setattr(vision_tower, "project", lambda *args: project(*args) * factor)
    monkeypatch.setattr(accel, "patch_all", partial(accel.patch_all, only=["vision_patch_embed", "text_mlp"]))
    with contextlib.nullcontext() if factor == 1 else pytest.raises(Disagreement, match="differs from stock's"):
        assert check._check_model("tiny", "qwen3_vl", torch.device("cuda", 0))[0] == "ok"
    assert torch.backends.cudnn.allow_tf32, "PyTorch's default"


@pytest.mark.parametrize("composite", [False, True])
@pytest.mark.parametrize("name", ["decode_attention", "linear_qkv"])
def test_check_takes_an_op_for_inference_forward_only(add_plugin, capsys, monkeypatch, name, composite):
    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel(name, OPS[name].reference, composite=composite)]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    monkeypatch.setattr("accel._cli.check.MODEL_TYPES", ())
    assert main(["check", "--device", "cpu"]) == 0
    assert len(re.findall(rf"ok +new {name} \w+ +(\d+) of \1 inputs, forward;", capsys.readouterr().out)) == 3


def test_check_names_the_kernels_of_an_op_that_has_several(add_plugin, capsys, monkeypatch):
    def narrow(gate, up):
        return OPS["swiglu"].reference(gate, up)

    def wide(gate, up):
        return narrow(gate, up)

    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel("swiglu", each) for each in (narrow, wide)]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    monkeypatch.setattr("accel._cli.check.MODEL_TYPES", ())
    assert main(["check", "--device", "cpu"]) == 0
    assert re.findall(r"ok +new (\w+) bf16", capsys.readouterr().out) == ["narrow", "wide"]


def test_check_fails_when_no_kernel_can_run(capsys, monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    assert main(["check", "--device", "cpu"]) == 1
    assert "named in ACCEL_SKIP" in capsys.readouterr().out


@slow_in_triton
def test_doctor_as_json(target, capsys):
    assert main(["doctor", "--json", "--diff"]) == 0
    report = json.loads(capsys.readouterr().out)
    device = str(torch.device(target.device)).replace(str(torch.device(target.device).index), "0")
    assert report["ops"]["swiglu"][device] == f"{target.backend} kernel"
    assert {patch["state"] for patch in report["patches"] if patch["name"].startswith("text_")} == {"applied"}
    assert any(diff.startswith("--- transformers") for diff in report["diffs"])
    assert report["versions"]["accel"] == accel.__version__


def test_doctor_shows_the_code_that_runs(capsys, monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "rms_norm")
    assert main(["doctor", "--diff"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^\+ +down_proj = .*_accel_swiglu\(.*self\.gate_proj", out, re.MULTILINE)
    assert "_accel_rms_norm" not in out
    assert re.search(r"rms_norm +on cpu +reference", out)


def test_doctor_says_why_a_kernel_leaves_ordinary_inputs_to_stock(add_plugin, capsys, monkeypatch):
    from accel.backends.cpu.linear import DECODING_KERNEL

    add_plugin(accel.Backend("native", "cpu", lambda: [DECODING_KERNEL]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    assert main(["doctor"]) == 0
    assert re.search(r"linear +on cpu +stock, or a kernel where it gains: .* 16 rows in fp32", capsys.readouterr().out)


@pytest.mark.parametrize("is_installed", [False, True])
def test_doctor_says_when_flash_linear_attention_is_missing(capsys, monkeypatch, is_installed):
    pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    finds = _patching.is_installed
    monkeypatch.setattr(_patching, "is_installed", lambda module: is_installed if module == "fla" else finds(module))
    assert main(["doctor"]) == 0
    assert (
        bool(re.search(r"Not installed\n +flash-linear-attention +.*Qwen3.5", capsys.readouterr().out)) != is_installed
    )


def test_mistakes_get_one_line(capsys, monkeypatch):
    assert main(["check", "--device", "tpu"]) == 2
    assert re.fullmatch(r"accel: error: there is no device 'tpu' here\. Choose from .*cpu\n", capsys.readouterr().err)
    monkeypatch.setenv("ACCEL_SKIP", "nonsense")
    done = subprocess.run([sys.executable, "-m", "accel", "doctor"], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert re.fullmatch(r"accel: error: unknown name 'nonsense' in ACCEL_SKIP\. Choose from .*\n", done.stderr)
