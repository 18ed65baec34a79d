"""`accel run` and `accel.auto`, in real processes."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import accel
from accel._cli import main, new_parser
from helpers import finish, on_demand, run_python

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


def start(folder, script, *arguments, **environment):
    (folder / "job.py").write_text(textwrap.dedent(script))
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", *arguments], cwd=folder, env=os.environ | environment, **options)


def reports(folder):
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.mark.on_demand
def test_a_spawned_child_runs_the_kernels_with_the_options(tmp_path):
    finish(start(tmp_path, MODEL_SCRIPT, "accel", "run", "--skip", "text_mlp", "job.py", "spawn"))
    assert reports(tmp_path) == {"child": [1, "applied", "skipped"]}


@pytest.mark.on_demand
@pytest.mark.parametrize("outside", ["torchrun", "accel"])
def test_under_torchrun_and_around_it(tmp_path, outside):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    commands = {
        "torchrun": ["torch.distributed.run", *launch, "-m", "accel", "run", "job.py"],
        "accel": ["accel", "run", "torchrun", *launch, "job.py"],
    }
    finish(start(tmp_path, MODEL_SCRIPT, *commands[outside]))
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
    process = start(tmp_path, script, "accel", "run", "-m", "job", "--strict", "--", "a b", PYTHONPATH=path)
    assert process.communicate() == ("__main__ ['--strict', '--', 'a b'] False theirs\n", mock.ANY)
    assert process.returncode == 7


@pytest.mark.on_demand
def test_the_scripts_own_call_holds(tmp_path):
    script = "\n    import accel; accel.patch_all(skip='text_mlp')" + MODEL_SCRIPT
    finish(start(tmp_path, script, "accel", "run", "job.py"))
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
        (["absent.py"], "absent.py is no file and no command"),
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
    message = r"did you mean compact\?\). Choose from options: compact, fused_loss, mixed_batches, strict"
    with pytest.raises(ValueError, match=message):
        importlib.import_module("accel.auto")
    assert main(["run", "-m", "job"]) == 2
    assert "'compakt' in ACCEL_OPTIONS" in capsys.readouterr().err


TRAINING_SCRIPT = """
    import os, subprocess, sys
    if "launch" in sys.argv:
        ranks = [subprocess.Popen([sys.executable, "job.py"], env=os.environ | {"RANK": rank}) for rank in "01"]
        sys.exit(any([rank.wait() for rank in ranks]))
    import torch, transformers
    config = transformers.Qwen3Config(vocab_size=9, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    transformers.Qwen3ForCausalLM(config)(torch.ones(1, 3, dtype=torch.long))
    print("done")
"""


def test_rank_0_speaks_once_and_every_rank_reports(tmp_path):
    (tmp_path / "report.jsonl").write_text("an earlier run's")
    arguments = ["accel", "run", "--compact", "--report", "report.jsonl", "job.py", "launch"]
    out, err = finish(start(tmp_path, TRAINING_SCRIPT, *arguments, TMPDIR=str(tmp_path)))
    assert out.split() == ["done", "done"]
    first, model, fused, *rest = err.splitlines()
    assert first == f"accel: patch_all(compact=True), version {accel.__version__}"
    assert model.split() == "accel: Model qwen3 in float32 on cpu".split()  # noqa: SIM905
    assert "norms" in fused
    assert all(line.startswith("accel: ") and "Model" not in line and "no model" not in line for line in rest)
    statuses = [json.loads(line) for line in (tmp_path / "report.jsonl").read_text().splitlines()]
    assert sorted(status["rank"] for status in statuses) == [0, 1]
    assert all(any(kernel["calls"] for kernel in status["kernels"]) for status in statuses)
    assert not list(tmp_path.glob("accel-run-*"))


@pytest.mark.parametrize(("options", "speaks"), [([], True), (["--quiet"], False)])
def test_it_says_so_if_no_model_was_patched(tmp_path, options, speaks):
    _, err = finish(start(tmp_path, "pass", "accel", "run", *options, "job.py"))
    assert err.startswith("accel: no model was patched") if speaks else not err


def test_a_report_that_cannot_be_written_is_refused_beforehand(tmp_path, capsys):
    assert main(["run", "--report", str(tmp_path / "absent/report"), "-m", "job"]) == 2
    assert "cannot write the report" in capsys.readouterr().err


def run_and_report(folder, script):
    """The exit status, what it printed, its count of summaries, and each reporting process's count of kernel calls."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a socket's path has to be short
        process = start(folder, script, "accel", "run", "--report", "report.jsonl", "job.py", TMPDIR=scratch)
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
        assert not list(Path(scratch).glob("accel-run-*"))
    assert all(line.startswith("accel: ") and "no model was patched" not in line for line in err.splitlines()), err
    statuses = map(json.loads, (folder / "report.jsonl").read_text().splitlines())
    calls = sorted(sum(kernel["calls"] for kernel in status["kernels"]) for status in statuses)
    return process.returncode, out, err.count("accel: Fused"), calls


WORK = """
    import concurrent.futures, ctypes, faulthandler, multiprocessing, os, signal, threading, time
    import accel, torch

    def work(calls=1):
        for _ in range(calls):
            accel.ops.swiglu(torch.ones(8), torch.ones(8))
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_pool_reports_each_worker_and_speaks_once(tmp_path, method):
    script = f"""{WORK}
    def work_and_wait(barrier):
        work()
        barrier.wait()

    if __name__ == "__main__":
        context = multiprocessing.get_context({method!r})
        barrier = context.Barrier(3)
        with context.Pool(2, work_and_wait, [barrier]):
            barrier.wait()
    """
    assert run_and_report(tmp_path, script) == (0, "", 1, [0, 1, 1])


def test_a_fork_reports_only_what_it_ran_itself(tmp_path):
    script = f"""{WORK}
    work(10)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        executor.submit(work, 1).result()
    for calls, leave in [(2, os._exit), (3, exit), (0, os._exit), (0, exit)]:
        if not os.fork():
            work(calls)
            leave(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ", flush=True)
    """
    assert run_and_report(tmp_path, script) == (0, "7 7 7 7 ", 2, [1, 2, 3, 10])


@pytest.mark.parametrize("method", ["fork", on_demand("spawn")])
def test_a_data_loaders_workers_are_silent(tmp_path, method):
    script = f"""{WORK}
    if __name__ == "__main__":
        work()
        loader = torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context={method!r})
        finished, terminated = iter(loader), iter(loader)
        list(finished), next(terminated)
        terminated._workers[0].terminate()
        terminated._workers[0].join()
        print(finished._workers[0].exitcode, terminated._workers[0].exitcode)
    """
    assert run_and_report(tmp_path, script) == (0, "0 0\n", 1, [1])


def test_it_reports_after_sigterm_and_dies_of_it(tmp_path):
    script = f"""{WORK}
    work()
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    while True:
        pass
    """
    assert run_and_report(tmp_path, script) == (-signal.SIGTERM, "", 1, [1])


# By what a worker does until SIGTERM comes: its code, its exit status, and whether it reports.
TERMINATED = {
    "sleeps": ("ready(); wait()", -15, True),
    "is deadlocked in C": ("ready(); deadlock(ctypes.CDLL(None))", -15, True),
    "sends it and exits": ("os.kill(os.getpid(), 15); os._exit(0)", -15, True),
    "leaves it to a native thread": ("native_threads(); block(); ready(); wait()", -15, True),
    "waits for it": ("block(); ready(); signal.sigwait([15])", 0, True),
    "has a handler": ("signal.signal(15, lambda *_: exit(3)); ready(); wait()", 3, True),
    "ignores it": ("signal.signal(15, signal.SIG_IGN); os.kill(os.getpid(), 15); time.sleep(1)", 0, True),
    "has faulthandler take it": ("faulthandler.register(15, null); os.kill(os.getpid(), 15); time.sleep(1)", 0, True),
    "restores the handler": ("signal.signal(15, signal.signal(15, print)); ready(); wait()", -15, False),
    "ends a child at once": ("for _ in range(20): end_a_child()\ntime.sleep(3)", 0, True),
    "closes its files": ("os.closerange(3, 999); time.sleep(3)", 0, True),
}


def test_sigterm_does_what_it_would_without_accel(tmp_path):
    script = f"""{WORK}
    def deadlock(libc):
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    def native_threads():
        libc = ctypes.CDLL(None)
        for _ in range(2):  # a signal ends a pause
            libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.pause, None)

    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def ready():
        os.system(f"(sleep 0.3; kill {{os.getpid()}}) &")

    def end_a_child():
        if not (child := os.fork()):
            time.sleep(10)
            os._exit(1)
        os.kill(child, signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM

    def wait():
        time.sleep(60)

    def worker(calls, code):
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.alarm(30)
        work(calls)
        exec(code)

    null = open(os.devnull, "w")
    work(99)
    codes = {[code for code, _, _ in TERMINATED.values()]}
    workers = [multiprocessing.get_context("fork").Process(target=worker, args=each) for each in enumerate(codes, 1)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
        print(process.exitcode)
    """
    _, out, _, calls = run_and_report(tmp_path, script)
    exit_codes = dict(zip(TERMINATED, map(int, out.split()), strict=True))
    found = {name: (exit_codes[name], number in calls) for number, name in enumerate(TERMINATED, 1)}
    assert found == {name: expected[1:] for name, expected in TERMINATED.items()}


def test_an_unknown_model_is_named_at_exit(tmp_path):
    script = """
    import torch, transformers
    config = transformers.MistralConfig(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    transformers.MistralForCausalLM(config)(torch.arange(4)[None])
    """
    _, err = finish(start(tmp_path, script, "accel", "run", "job.py"))
    assert "MistralForCausalLM" in err


def test_a_handler_from_before_the_patching_stays(tmp_path):
    script = f"""
    import signal
    signal.signal(signal.SIGTERM, lambda *_: print("handled")){WORK}
    work()
    for _ in range(2):
        signal.raise_signal(signal.SIGTERM)
    """
    assert run_and_report(tmp_path, script) == (0, "handled\nhandled\n", 1, [1])
