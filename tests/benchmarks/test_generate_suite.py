"""The generate suite really runs, at tiny sizes. Nothing here asserts a speed."""

import importlib.metadata
import json
import re

import pytest
import torch

import accel
from accel._cli import main, new_parser
from accel._models import RELEASED, _generation, tiny_model
from accel._models._building import new_config
from accel._support._log import Unavailable
from accel.benchmarks.implementations.ours import ACCEL, ACCEL_NO_GRAPH
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import report, result_file
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.result_file import Results, Row
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites import generate
from accel.benchmarks.suites.generate import GenerateCase
from helpers import on_demand

CPU = torch.device("cpu")


def tiny_case(model_type="qwen3_vl", device=CPU):
    subject = Subject.of("tiny", tiny_model.describe(model_type), 32, torch.float32)
    return GenerateCase("3 rows", subject, device, 3, 3, 16)


def bench(folder, options):
    (folder / "config.json").write_text(json.dumps(tiny_model.describe()))
    arguments = f"bench generate --device cpu --model {folder} --tokens 32 --rows 1,3 --new-tokens 5 --rounds 1"
    arguments += " --cases row"
    assert main([*arguments.split(), *options.split(), "--out", str(folder / "run.json")]) == 0
    return {(row.case, row.implementation): row for row in result_file.load(folder / "run.json").rows}


@pytest.mark.parametrize("implementation", ["accel", on_demand("compiled")])
def test_the_command(tmp_path, implementation):
    rows = bench(tmp_path, f"--baselines liger,{implementation}")
    for case, count in {"1 row": 1, "3 rows": 3}.items():
        assert not rows[case, "liger"].seconds
        row = rows[case, implementation]
        assert (len(row.seconds), row.failure, row.note) == (1, "", "")
        assert row.size.endswith("fp32; 5 new tokens")
        assert row.metrics["tokens"] == count
        assert row.metrics["error"] < 1e-4
        assert {"first_token_seconds", "peak_bytes", "bytes"} < row.metrics.keys()
        assert rows[case, "copy"].seconds


@pytest.mark.rig("vllm")
@pytest.mark.on_demand
def test_vllm_is_a_baseline(tmp_path):
    if importlib.metadata.version("vllm").startswith("0.23"):
        pytest.skip("its torch fails to compile the stock model for a CPU")
    row = bench(tmp_path, "--baselines vllm")["3 rows", "vllm"]
    assert (len(row.seconds), row.failure) == (1, "")
    assert row.metrics["first_token_seconds"] > 0


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_accels_rows_come_from_its_steps(model_type):
    case = tiny_case(model_type)
    stock, ours = case.warm_up(STOCK), case.warm_up(ACCEL)
    assert _largest_error(ours.answers, stock.answers) < 1e-4
    before = accel.status().decoding
    case.turn(ACCEL)
    after = accel.status().decoding
    assert after.eager_steps - before.eager_steps + after.replayed_steps - before.replayed_steps == case.new_tokens - 1


@pytest.mark.rig("ascend")
@pytest.mark.on_demand
def test_each_turn_captures_a_graph_unless_that_is_skipped(target):
    case = tiny_case(device=torch.device(target.device))
    expected = case.warm_up(STOCK).answers
    for implementation, captures in {ACCEL: 2, ACCEL_NO_GRAPH: 0}.items():  # a turn begins with a warm-up
        accel.unpatch_all()
        assert _largest_error(case.warm_up(implementation).answers, expected) < 1e-3
        before, metrics = accel.status().decoding.captures, case.turn(implementation).metrics
        assert accel.status().decoding.captures == before + captures
        assert (metrics.get("replayed", 0) > 0.5) == (metrics.get("capture_seconds", 0) > 0) == bool(captures)


def test_stocks_steps_do_not_pass_for_accels(monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "generate")
    with pytest.raises(Unavailable, match=r"generate fell back to stock.*ACCEL_SKIP"):
        tiny_case().warm_up(ACCEL)


def test_the_clock_does_not_wait_between_tokens(monkeypatch):
    waits = []
    monkeypatch.setattr(_generation, "synchronize", waits.append)
    tiny_case().turn(STOCK)
    assert len(waits) == 3  # at the start, the first token and the end


def test_rows_are_padded_on_the_left_and_keep_their_images():
    subject = tiny_case().subject
    config = new_config(subject.description)
    batch = subject.padded_batch(config, CPU, 4)
    assert batch["attention_mask"].tolist() == [[0] * padding + [1] * (32 - padding) for padding in (0, 2, 4, 6)]
    assert (batch["input_ids"] == config.image_token_id).sum(1).tolist() == [8] * 4
    assert len(batch["pixel_values"]) == batch["image_grid_thw"].prod(1).sum() == 4 * 32


@pytest.mark.parametrize(
    ("model", "rows", "gigabytes"),
    [("8B", 1, 15.14 + 0.17), ("2B", 1, 3.44 + 0.13), ("30B-A3B", 1, 6.08 + 0.11), ("30B-A3B", 8, 26.0 + 0.82)],
)
def test_the_bytes_of_a_step_are_its_weights_and_its_cache(model, rows, gigabytes):
    subject = Subject.of(model, RELEASED[f"Qwen3-VL-{model}"], 1024, torch.bfloat16)
    case = GenerateCase("some rows", subject, CPU, rows, rows, 256)
    assert case.work["bytes"] / 1e9 == pytest.approx(gigabytes, rel=0.003)


def test_the_default_cases():
    cases = generate.SUITE.cases(BenchmarkPlan(new_parser().parse_args(["bench", "--device", "cpu"])))
    first, others = [case for case in cases if "row" in case.name], cases[6:]
    assert [(case.subject.tokens, case.rows) for case in first] == [(n, r) for n in (32, 128) for r in (1, 8, 32)]
    kinds = {case.name.replace(",", "").split()[0] for case in others}
    assert kinds == {"answer", "rollout", "QLoRA", "sampling", "text", "SmolLM2", "speculation"}
    assert {case.subject.dtype for case in others if isinstance(case, generate.TextCase)} == {torch.bfloat16}


def test_the_table():
    step = {"tokens": 8, "bytes": 15e9, "first_token_seconds": 0.25, "peak_bytes": 17e9}
    rows = [
        Row("generate", "8 rows", "s", "stock", [0.04], step),
        Row("generate", "8 rows", "s", "stock-no-cudnn", [0.03], step),
        Row(
            "generate", "8 rows", "s", "accel", [0.01], step | {"capture_seconds": 0.2, "replayed": 0.99, "error": 0.01}
        ),
        Row("generate", "8 rows", "s", "copy", [0.001], {"bytes": 3e9}),
    ]
    text = re.sub(r"  +", " | ", report.as_text(Results("", "", {}, {}, rows, complete=True)))
    assert "| 4.00x | 3.00x | 800.0 | 1600.0 | 50% | 250.0 ms | 17.0 GB | 1e-02 | 200.0 ms | 99%" in text
