"""What `accel run` prints and writes as ranks, workers and terminated processes end."""

import json
import signal
import tempfile
from pathlib import Path

import pytest

import accel
from accel._cli import main
from helpers import finish, on_demand, start_script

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
    out, err = finish(start_script(tmp_path, TRAINING_SCRIPT, *arguments, TMPDIR=str(tmp_path)))
    assert out.split() == ["done", "done"]
    first, model, fused, *rest = err.splitlines()
    assert first == f"accel: running with patch_all(compact=True), version {accel.__version__}"
    assert model.split() == "accel: Model qwen3 in float32 on cpu".split()  # noqa: SIM905
    assert "norms" in fused
    assert all(line.startswith("accel: ") and "Model" not in line and "no model" not in line for line in rest)
    statuses = [json.loads(line) for line in (tmp_path / "report.jsonl").read_text().splitlines()]
    assert sorted(status["rank"] for status in statuses) == [0, 1]
    assert all(any(kernel["calls"] for kernel in status["kernels"]) for status in statuses)
    assert not list(tmp_path.glob("accel-run-*"))


@pytest.mark.parametrize(("options", "speaks"), [([], True), (["--quiet"], False)])
def test_it_says_so_if_no_model_was_patched(tmp_path, options, speaks):
    _, err = finish(start_script(tmp_path, "pass", "accel", "run", *options, "job.py"))
    assert err.startswith("accel: no model was patched") if speaks else not err


def test_switched_off_it_does_not_blame_the_model(tmp_path):
    _, err = finish(start_script(tmp_path, TRAINING_SCRIPT, "accel", "run", "job.py", ACCEL_DISABLE="1"))
    (line,) = err.splitlines()
    assert "ACCEL_DISABLE" in line


def test_a_report_that_cannot_be_written_is_refused_beforehand(tmp_path, capsys):
    assert main(["run", "--report", str(tmp_path / "absent/report"), "-m", "job"]) == 2
    assert "cannot write the report" in capsys.readouterr().err


def run_and_report(folder, script):
    """The exit status, what it printed, its count of summaries, and each reporting process's count of kernel calls."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a socket's path has to be short
        process = start_script(folder, script, "accel", "run", "--report", "report.jsonl", "job.py", TMPDIR=scratch)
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
    _, err = finish(start_script(tmp_path, script, "accel", "run", "job.py"))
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
