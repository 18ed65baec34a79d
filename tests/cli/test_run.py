"""`accel run` and `accel.auto`, in real processes."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

import accel
from accel._cli import main, new_parser
from helpers import finish, run_python, start_script

# Its first import is of the module to patch, and it never imports accel by name.
MODEL_SCRIPT = """
    import json, multiprocessing, os, sys

    def report(name):
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRMSNorm
        import torch

        Qwen3VLTextRMSNorm(128)(torch.ones(2, 128))
        status = sys.modules["accel"].status()
        calls = sum(k.calls for k in status.kernels if k.op == "rms_norm")
        states = {p.name: p.state for p in status.patches if p.module == Qwen3VLTextRMSNorm.__module__}
        with open(f"{name}.json", "w") as file:
            json.dump([calls, states["text_norm"], states["text_mlp"]], file)

    if __name__ == "__main__":
        if "spawn" in sys.argv:
            multiprocessing.get_context("spawn").Process(target=report, args=("child",)).start()
        else:
            report(os.environ.get("RANK", "parent"))
"""


def reports(folder):
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.mark.on_demand
def test_a_spawned_child_runs_the_kernels_with_the_options(tmp_path):
    finish(start_script(tmp_path, MODEL_SCRIPT, "accel", "run", "--skip", "text_mlp", "job.py", "spawn"))
    assert reports(tmp_path) == {"child": [1, "applied", "skipped"]}


@pytest.mark.on_demand
@pytest.mark.parametrize("outside", ["torchrun", "accel"])
def test_under_torchrun_and_around_it(tmp_path, outside):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    commands = {
        "torchrun": ["torch.distributed.run", *launch, "-m", "accel", "run", "job.py"],
        "accel": ["accel", "run", "torchrun", *launch, "job.py"],
    }
    finish(start_script(tmp_path, MODEL_SCRIPT, *commands[outside]))
    assert reports(tmp_path) == {rank: [1, "applied", "applied"] for rank in "01"}


def test_a_module_sees_what_python_would_give_it(tmp_path):
    script = """
        import sitecustomize, sys
        print(__name__, sys.argv[1:], "torch" in sys.modules, sitecustomize.OWNER)
        sys.exit(7)
    """
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'theirs'")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    process = start_script(tmp_path, script, "accel", "run", "-m", "job", "--strict", "--", "a b", PYTHONPATH=path)
    assert process.communicate() == ("__main__ ['--strict', '--', 'a b'] False theirs\n", mock.ANY)
    assert process.returncode == 7


@pytest.mark.on_demand
def test_the_scripts_own_call_holds(tmp_path):
    script = "\n    import accel; accel.patch_all(skip='text_mlp')" + MODEL_SCRIPT
    finish(start_script(tmp_path, script, "accel", "run", "job.py"))
    assert reports(tmp_path) == {"parent": [1, "applied", "skipped"]}


def test_options_after_the_script_are_the_scripts():
    theirs = ["job.py", "-h", "--version", "-m", "--skip", "x"]
    options = new_parser().parse_args(["run", "--fused-loss", *theirs])
    assert (options.program, options.fused_loss, options.skip, options.is_module) == (theirs, True, [], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name what to run"),
        (["-m"], "name what to run"),
        (["absent.py"], "absent.py is neither a file nor a command"),
        (["--skip", "text_nrom", __file__], "did you mean text_norm"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """`accel run` on a new file, with a child process in place of this one's replacement."""

    def execve(program, command, environment):
        sys.exit(subprocess.run(command, executable=program, env=environment).returncode)

    def run(name, text, mode):
        (tmp_path / name).write_bytes(text.encode())
        (tmp_path / name).chmod(mode)
        try:
            return main(["run", name, "a b"])
        except SystemExit as error:
            return error.code

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", execve)
    return run


each_mode = pytest.mark.parametrize("mode", [0o644, 0o755], ids=["plain", "executable"])
SHELL, PYTHON = 'echo "$1" "${_ACCEL_RUN:+patched}"\n', "import sys; print(sys.argv[1], 'patched')"


@each_mode
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.sh", f"#!/bin/bash\n{SHELL}"),
        ("train.sh", SHELL),
        ("train", f"#! /usr/bin/env bash\n{SHELL}"),
        ("train job.slurm", f"#!/bin/sh -e\n{SHELL}"),
        ("train", '#!/usr/bin/awk -f\nBEGIN { print ARGV[1], "patched" }\n'),
        ("train", f"#!{sys.executable}\n{PYTHON}\n"),
        ("train", f"\ufeff#!{sys.executable}\r\n{PYTHON}\r\n"),
        ("train.py", f"#!/absent/python\r\n{PYTHON}\r\n"),
    ],
    ids=["bash", "no line", "env", "an option", "awk", "python", "python from Windows", "py"],
)
def test_a_script_gets_its_interpreter(run_file, capfd, name, text, mode):
    assert run_file(name, text, mode) == 0
    assert capfd.readouterr().out == "a b patched\n"


@pytest.mark.parametrize("first_line", ["", "#!/absent/python3.9"])
def test_any_other_plain_file_is_for_this_python(run_file, capfd, first_line):
    assert run_file("train", f"{first_line}\nimport sys; print(sys.executable)", 0o644) == 0
    assert capfd.readouterr().out == f"{sys.executable}\n"


@each_mode
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#!/usr/bin/env bash\r\nmkdir out\r\n", "train.sh has Windows line endings"),
        ("mkdir out\r\n", "train.sh has Windows line endings"),
        ("\ufeff#!/bin/sh\nmkdir out\n", "or a byte-order mark"),
        ("#!/absent/bash\nmkdir out\n", "train.sh needs /absent/bash"),
    ],
)
def test_a_script_that_cannot_run_as_written_is_not_started(run_file, capfd, text, message, mode):
    assert run_file("train.sh", text, mode) == 2
    assert message in capfd.readouterr().err


def test_importing_auto_is_patch_all():
    run_python("""
        import importlib, sys
        importlib.import_module("accel.auto")
        assert "transformers" not in sys.modules
        import accel
        assert {p.state for p in accel.status().patches if p.name == "text_norm"} == {"pending"}
        assert accel.status().patches == accel.patch_all().patches
    """)


def test_importing_auto_keeps_the_options_of_an_earlier_call(monkeypatch):
    monkeypatch.delitem(sys.modules, "accel.auto", raising=False)
    before = accel.patch_all(mixed_batches=True, skip="text_norm").patches
    importlib.import_module("accel.auto")
    assert accel.status().patches == before


@pytest.mark.parametrize("start_with", [["job.py", "auto"], ["-m", "accel", "run", "--compact", "job.py"]], ids=str)
def test_options_from_the_environment(tmp_path, start_with):
    script = """
        import sys
        __import__("accel.auto" if "auto" in sys.argv else "accel")
        states = {p.name: p.state for p in sys.modules["accel"].status().patches}
        print(*(states[name] for name in ("fused_loss", "compact", "mixed_batches")))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    options = {"ACCEL_OPTIONS": "Fused_Loss, compact" if "auto" in start_with else "fused_loss"}
    run = subprocess.run([sys.executable, *start_with], cwd=tmp_path, env=os.environ | options, capture_output=True)
    assert run.stdout.split() == [b"pending", b"pending", b"skipped"], run.stderr


def test_an_unknown_option_in_the_environment_lists_the_known(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_OPTIONS", "compakt")
    monkeypatch.delitem(sys.modules, "accel.auto", raising=False)
    message = r"did you mean compact\?\). Choose from options: compact, fused_loss, keep_groups, mixed_batches, reuse"
    with pytest.raises(ValueError, match=message):
        importlib.import_module("accel.auto")
    assert main(["run", "-m", "job"]) == 2
    assert "'compakt' in ACCEL_OPTIONS" in capsys.readouterr().err
