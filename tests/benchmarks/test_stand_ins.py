"""No time is recorded or shown from a rig, and its peaks are the real allocator's."""

import json
from types import SimpleNamespace

import pytest
import torch

from accel._api import _machine as machine
from accel._cli import demo, demo_jobs, main
from accel._models import tiny_model
from accel._report._record import record
from accel.benchmarks.runner import result_file
from helpers import run_python


@pytest.fixture
def stand_in(target):
    if not machine.is_stand_in(torch.device(target.device)):
        pytest.skip("this device's times are real")
    return target.device


@pytest.mark.rig("cuda")
def test_a_benchmark_has_peaks_and_no_times(driver, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe()))
    options = f"--model {tmp_path} --tokens 32 --cases prefill --rounds 1 --baselines stock"
    assert main(["bench", "models", *options.split(), "--out", str(tmp_path / "run.json")]) == 0
    results = result_file.load(tmp_path / "run.json")
    [stock] = results.rows
    assert (stock.seconds, stock.failure) == ([], "")
    assert stock.metrics["peak_bytes"] > 2 * tiny_model.build().num_parameters()
    assert "stand-in" in results.hardware["device"]
    assert "Model steps, not timed, since the device is only a stand-in" in capsys.readouterr().out


def test_times_among_the_metrics_go_too():
    row = result_file.Row("ops", "a case", "a size", "stock", [1.0], {"bytes": 8, "device_seconds": 0.5})
    row.forget_times()
    assert (row.seconds, row.metrics) == ([], {"bytes": 8})


@pytest.mark.cuda_ci
def test_there_is_no_profile(stand_in, capsys):
    assert main(["bench", "--profile", "--device", stand_in]) != 0
    assert "stand-in for a real card, so it has no times to profile" in capsys.readouterr().err


@pytest.mark.cuda_ci
def test_the_demo_shows_no_time(stand_in, capsys):
    job = demo_jobs.Job("a job", {}, "ones", lambda rows: torch.ones(rows, device=stand_in))
    record.counters["generate"].update(eager_steps=3, captures=1, capture_seconds=0.5)
    demo._show_jobs(SimpleNamespace(device=torch.device(stand_in), dtype=torch.float32), [job])
    out = capsys.readouterr().out
    title, header, row = out.split("\n\n")[-2].splitlines()
    assert "replayed 0 from 1 graph.\n" in out
    assert title.startswith("This device is only a stand-in for a real card, so no times are shown.")
    assert " ".join(header.split()) == "job peak memory difference options"
    assert " ".join(row.split()) == "a job 0 -> 0 MB 0.0e+00 in ones none"


@pytest.mark.rig("cuda")
@pytest.mark.on_demand
def test_the_peak_that_is_counted_without_a_gpu_is_the_allocators(driver):
    out, _ = run_python(
        """
        import torch
        from accel.benchmarks.implementations.ours import ACCEL_FUSED
        from accel.benchmarks.implementations.stock import STOCK
        from accel.benchmarks.suites import counts
        from accel.benchmarks.runner import subject

        model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16).with_depth(4, 2)
        for implementation in (STOCK, ACCEL_FUSED):
            built = model.build(implementation, torch.device("cuda")).train()
            batch = model.batch(built.config, built.device)
            subject.train_step(built, batch, implementation)  # for cuBLAS's workspaces
            built.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            subject.train_step(built, batch, implementation)
            counted = counts.CountCase("training step", model, torch.device("cpu")).turn(implementation)
            print(counted.metrics["peak_bytes"] / (torch.cuda.max_memory_allocated() - before))
        """,
        RIG_DRY=1,
    )
    assert list(map(float, out.split())) == pytest.approx([1, 1], abs=0.03)
