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
from accel._cli import check, main, new_parser
from accel._dispatch._accuracy import Disagreement
from accel._registry._op import FLOATS, OPS
from accel._splicing import _patching
from accel.plugin import Refusal, Unavailable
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
        (torch.mul, "accel switched this kernel off"),
        # Right on the first-use check's input, and wrong on one of the wider set.
        (lambda gate, up: OPS["swiglu"].reference(gate.clamp(max=50), up), "on the test input 'saturated gate"),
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
    from accel.patches.transformers.vision import tower as vision_tower

    project = vision_tower.project
    monkeypatch.setattr(vision_tower, "project", lambda *args: project(*args) * factor)
    monkeypatch.setattr(accel, "patch_all", partial(accel.patch_all, only=["vision_patch_embed", "text_mlp"]))
    with contextlib.nullcontext() if factor == 1 else pytest.raises(Disagreement, match="differs from stock by"):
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
    assert "switched off" in capsys.readouterr().out


@slow_in_triton
def test_doctor_as_json(target, capsys):
    assert main(["doctor", "--json", "--diff"]) == 0
    report = json.loads(capsys.readouterr().out)
    device = str(torch.device(target.device)).replace(str(torch.device(target.device).index), "0")
    assert report["ops"]["swiglu"][device] == f"{target.backend} kernel"
    in_transformers = [patch for patch in report["patches"] if patch["module"].startswith("transformers")]
    assert {patch["state"] for patch in in_transformers if patch["name"].startswith("text_")} == {"applied"}
    assert any(diff.startswith("--- transformers") for diff in report["diffs"])
    assert report["versions"]["accel"] == accel.__version__


def test_doctor_shows_the_code_that_runs(capsys, monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "rms_norm")
    assert main(["doctor", "--details", "--diff"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^\+ +down_proj = _accel_gated_mlp\w*\(self, x", out, re.MULTILINE)
    assert "_accel_rms_norm" not in out
    assert re.search(r"rms_norm +on cpu +reference", out)


def test_doctor_says_why_a_kernel_leaves_ordinary_inputs_to_stock(add_plugin, capsys, monkeypatch):
    from accel.backends.cpu.linear import DECODING_KERNEL

    add_plugin(accel.Backend("native", "cpu", lambda: [DECODING_KERNEL]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    assert main(["doctor", "--details"]) == 0
    assert re.search(
        r"linear +on cpu +stock, or a kernel where that is faster .* 16 rows in fp32", capsys.readouterr().out
    )


@pytest.mark.parametrize("is_installed", [False, True])
def test_doctor_says_when_flash_linear_attention_is_missing(capsys, monkeypatch, is_installed):
    pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    finds = _patching.is_installed
    monkeypatch.setattr(_patching, "is_installed", lambda module: is_installed if module == "fla" else finds(module))
    report = doctor(capsys)
    assert ("flash-linear-attention" in report["missing"]) != is_installed
    assert not report["problems"]


def doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_doctor_opens_with_a_verdict(capsys):
    assert main(["doctor"]) == 0
    verdict, problems, _ = capsys.readouterr().out.split("\n\n")
    assert re.match(r"Device +(\w+).* with the \1 backend\nKernels +\d+ passed a quick accuracy test\n", verdict)
    assert re.search(r"transformers [\d.]+: qwen3_vl, ", verdict)
    assert "liger_kernel" not in verdict or re.search(r"liger_kernel \d", verdict)
    assert len(verdict.splitlines()) < 10
    assert problems == "No problem found."


def test_doctors_details_leave_out_what_does_not_apply(add_plugin, capsys):
    add_plugin(accel.Backend("faraway", "xla", lambda: 1 / 0))
    assert main(["doctor", "--details"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"No problem found.*\nVersions\n.*\nOps\n.*\nPatches\n.*\nBackends\n", out, re.DOTALL)
    assert not re.search("faraway|fused_loss|pending", out)


@pytest.mark.parametrize(("variable", "value"), [("ACCEL_DISABLE", "1"), ("ACCEL_SKIP", "cpu,swiglu,text_norm")])
def test_what_is_switched_off_is_no_problem(capsys, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert main(["doctor"]) == 0
    assert f"{variable}={value}\n\nNo problem found." in capsys.readouterr().out


def raising(error):
    def fail(*_):
        raise error

    return fail


FAULTS = {
    "backend": accel.Backend("faulty", "cpu", raising(OSError("no driver"))),
    "kernel": accel.Backend("faulty", "cpu", lambda: [accel.Kernel("swiglu", torch.mul)]),
    "patch": accel.Patch("faulty", "json", raising(accel.plugin.Unavailable("unfamiliar code"))),
    "plugin": accel.Backend("cpu", "cpu", list),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_doctor_names_a_problem(add_plugin, capsys, monkeypatch, kind):
    monkeypatch.setattr("accel._api._machine.devices", lambda: [torch.device("cpu")])
    absent = Unavailable(Refusal("absent", "this release", "lacks it"))
    add_plugin(FAULTS[kind], accel.Patch("idle", "json", raising(absent)), name="faulty")
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    (problem,) = out.split("\n\n")[1].split("\n  - ")[1:]
    assert kind in problem
    assert ("swiglu" if kind == "kernel" else "faulty") in problem
    assert ("and 1 failed" in out) == (kind == "kernel")


def test_a_device_extension_that_does_not_load_is_a_problem(add_plugin, capsys, monkeypatch, tmp_path):
    (tmp_path / "torch_hpu.py").write_text("raise OSError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    add_plugin(accel.Backend("gaudi", "hpu", lambda: __import__("torch_hpu")))
    (problem,) = doctor(capsys)["problems"]
    assert "gaudi" in problem


@pytest.mark.parametrize(
    ("library", "file", "code", "problems"),
    [
        ("optional", "layer", "import an_extra.nn", 0),
        ("chained", "layer", "try: import an_extra\nexcept ImportError as error: raise OSError from error", 0),
        ("required", "layer", "import a_need", 1),
        ("unusable", "__init__", "import an_extra", 1),
        ("mismatched", "layer", "import torch.absent", 1),
        ("broken", "layer", "1 / 0", 1),
    ],
)
def test_a_module_that_fails_to_import(add_plugin, capsys, monkeypatch, tmp_path, library, file, code, problems):
    files = {
        f"{library}/__init__.py": "",
        f"{library}/{file}.py": code,
        f"{library}-1.dist-info/METADATA": 'Requires-Dist: A-Need>=1\nRequires-Dist: an-extra; extra == "all"',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    add_plugin(accel.Patch("theirs", f"{library}.layer", lambda module: list))
    assert len(doctor(capsys)["problems"]) == problems


def test_every_option_has_a_sentence_of_help():
    (commands,) = [action.choices for action in new_parser()._actions if action.dest == "command"]
    for parser in commands.values():
        assert parser.format_help()
        for action in parser._actions[1:]:  # after argparse's own --help
            assert re.fullmatch(r"[A-Z].*\.", action.help or ""), action.dest


def test_mistakes_get_one_line(capsys, monkeypatch):
    assert main(["check", "--device", "tpu"]) == 2
    assert re.fullmatch(r"accel: error: there is no device 'tpu' here\. Choose from .*cpu\n", capsys.readouterr().err)
    monkeypatch.setenv("ACCEL_SKIP", "nonsense")
    done = subprocess.run([sys.executable, "-m", "accel", "doctor"], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert re.fullmatch(r"accel: error: unknown name 'nonsense' in ACCEL_SKIP\. Choose from .*\n", done.stderr)
