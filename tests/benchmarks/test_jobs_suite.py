"""The jobs suite really runs, at tiny sizes. Nothing here asserts a speed."""

import json
import re
import sys
from dataclasses import replace

import pytest
import torch

import accel
from accel._cli import main, new_parser
from accel._models import tiny_model
from accel._support._log import Unavailable
from accel.benchmarks.implementations.ours import ACCEL, ACCEL_REUSE, ACCEL_REUSE_UINT8, ACCEL_UINT8
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import BenchmarkPlan, result_file
from accel.benchmarks.runner.result_file import Results, Row
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites.jobs import SUITE, inputs
from accel.benchmarks.suites.jobs.chats import AgentCase, QuestionsCase, UnrelatedCase
from accel.benchmarks.suites.jobs.grpo import GrpoCase
from accel.benchmarks.suites.jobs.inputs import Pictures
from accel.benchmarks.suites.jobs.processing import JpegCase, PhotoCase, VideoCase

TINY = inputs.with_special_tokens(Subject.of("tiny", tiny_model.describe(), inputs.MOST_IMAGE_TOKENS, torch.float32))
IMAGE_TOKENS, NEW_TOKENS = 48, 3


def job(kind, images, rounds=1):
    return kind("a job", TINY, torch.device("cpu"), Pictures(images, 64, 48), NEW_TOKENS, rounds)


def beside_stock(case, implementation):
    stock, ours = case.warm_up(STOCK), case.warm_up(implementation)
    assert all(any(values) for values in stock.answers)
    assert _largest_error(ours.answers, stock.answers) <= case.tolerance
    assert ours.note == ""
    return stock.metrics, ours.metrics


def images(metrics):
    return metrics["images_processed"], metrics["images_encoded"]


def test_the_agent_handles_each_image_once_under_reuse():
    stock, ours = beside_stock(job(AgentCase, 3), ACCEL_REUSE_UINT8)
    assert (images(stock), images(ours)) == ((6, 6), (3, 3))
    a_turn = IMAGE_TOKENS + 23 + NEW_TOKENS  # with the template's tokens
    last_prompt = stock["tokens_prefilled"] // 3 + a_turn
    assert last_prompt - 2 * NEW_TOKENS <= ours["tokens_prefilled"] <= last_prompt
    assert ours["tokens_prefilled"] == accel.status().reuse.tokens_prefilled
    assert ours["pixel_bytes"] < stock["pixel_bytes"] / 6


def test_by_default_the_counts_are_stocks():
    stock, ours = beside_stock(job(QuestionsCase, 1), ACCEL)
    assert ours == stock
    assert images(stock) == (4, 4)
    assert sys.getprofile() is None


def test_unrelated_calls_share_only_the_start_of_the_template():
    stock, ours = beside_stock(job(UnrelatedCase, 3), ACCEL_REUSE)
    assert images(stock) == images(ours) == (3, 3)
    assert 0 <= stock["tokens_prefilled"] - ours["tokens_prefilled"] <= 2 * 7


def test_the_cost_of_reuse_is_not_timed_where_it_fell_back():
    case = job(UnrelatedCase, 0)
    case.resident(ACCEL_REUSE).model.model.language_model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(Unavailable, match="reuse=True kept no KV cache"):
        case.warm_up(ACCEL_REUSE)


def test_every_run_starts_and_ends_with_nothing_kept():
    case = job(QuestionsCase, 1, rounds=0)
    for run in (case.turn, case.warm_up):
        with case.set_up(ACCEL_REUSE) as earlier:
            earlier.run()
        assert accel.status().reuse.host_bytes
        accel.reset_status()
        assert run(ACCEL_REUSE).seconds > 0
        after = accel.status().reuse
        # The warm-up has a short job before its own.
        assert (after.images_encoded, after.host_bytes) == (1 + (run == case.warm_up), 0)


def test_the_check_would_notice_the_features_of_an_earlier_image(monkeypatch):
    case, drawn = job(AgentCase, 3), inputs._drawn
    right = case.warm_up(STOCK)
    monkeypatch.setattr(inputs, "_drawn", lambda *args: drawn(*args[:-1], min(args[-1], 1)))
    assert _largest_error(case.warm_up(STOCK).answers, right.answers) > 100 * case.tolerance


def test_a_grpo_step_handles_each_image_once_under_reuse():
    pytest.importorskip("trl")
    stock, ours = beside_stock(replace(job(GrpoCase, 2), subject=replace(TINY, tokens=4)), ACCEL_REUSE_UINT8)
    assert (images(stock), images(ours)) == ((2 * 8 * 4, 2 * 8 * 3), (2, 2))


@pytest.mark.parametrize(("kind", "count", "frames"), [(JpegCase, 1, 1), (PhotoCase, 1, 1), (VideoCase, 2, 2)])
def test_the_processor_gives_stocks_bits_in_fewer_bytes(kind, count, frames):
    case = kind("a call", TINY, Pictures(count, 64, 48))
    stock, ours = beside_stock(case, ACCEL_UINT8)
    assert stock["pixel_bytes"] == 64 * 48 * 3 * 2 * 4
    assert ours["pixel_bytes"] == pytest.approx(64 * 48 * 3 * frames, rel=0.2)
    assert case.turn(ACCEL_UINT8).seconds > 0


def test_a_processor_that_ran_stocks_code_is_not_timed():
    with pytest.raises(Unavailable, match="the patch processor did not run"):
        PhotoCase("a call", TINY, Pictures(1, 64, 48)).warm_up(replace(ACCEL, options={"skip": ["processor"]}))


@pytest.mark.parametrize(("options", "rounds", "rows"), [("", 0, 4), ("--rounds=2", 2, 5)])
def test_on_a_cpu_the_agent_runs_once_unless_rounds_are_asked_for(options, rounds, rows):
    plan = BenchmarkPlan(new_parser().parse_args(["bench", "jobs", "--device=cpu", *options.split()]))
    (agent,) = (case for case in SUITE.cases(plan) if isinstance(case, AgentCase))
    assert (agent.rounds, len(agent.implementations)) == (rounds, rows)


def test_more_work_is_a_regression(tmp_path):
    for name, count in {"old": 8, "new": 9}.items():
        rows = [Row("jobs", "agent", "a size", "accel-reuse", metrics={"images_encoded": count})]
        result_file.save(Results("", "", {}, {}, rows), tmp_path / name)
    assert main(["bench", "--compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 1


@pytest.mark.on_demand
def test_the_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe()))
    options = f"--device cpu --model {tmp_path} --tokens 16 --new-tokens 2 --cases jpeg,agent --baselines accel-reuse"
    assert main(["bench", "jobs", *options.split(), "--out", str(tmp_path / "run.json")]) == 0
    rows = result_file.load(tmp_path / "run.json").rows
    assert [(len(row.seconds), row.failure, row.note) for row in rows] == [(5, "", "")] * 2 + [(1, "", "")] * 2
    assert re.search(r"stock .* 36 +36 .*\n +accel-reuse .* 8 +8 ", capsys.readouterr().out)
