"""The compact suite really runs, at tiny sizes. Nothing here asserts a speed."""

import json
import re

import pytest
import torch

import accel
from accel._cli import main
from accel._models import tiny_model
from accel._models._building import new_config
from accel._support._log import Unavailable
from accel.benchmarks.implementations.ours import ACCEL_COMPACT, ACCEL_FUSED
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import result_file
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites import compact


def tiny(tokens):
    return Subject.of("tiny", tiny_model.describe(), tokens, torch.float32)


def case_named(name, prompt=193, answer=8):
    (name,) = (step for step in (compact.GROUP, compact.PADDED, compact.UNIQUE) if name in step)
    return compact.CompactCase(name, tiny(prompt), torch.device("cpu"), answer)


@pytest.mark.parametrize(("prompt", "answer"), [(193, 32), (768, 200)])
def test_the_batches_have_the_stated_shapes(prompt, answer):
    config = new_config(tiny_model.describe())
    group, mixed = (case_named(name, prompt, answer).batch(config) for name in ("group", "padded"))
    assert (len(group["input_ids"][:, :prompt].unique(dim=0)), len(group["input_ids"].unique(dim=0))) == (1, 8)
    assert torch.equal(group["labels"][:, 1:], group["input_ids"][:, prompt:])
    assert (group["labels"][:, 0] == -100).all()
    assert mixed["attention_mask"].float().mean() == pytest.approx(0.61, abs=0.005)


@pytest.mark.parametrize(
    ("name", "tokens", "patches"),
    [
        ("group", 7 / 8 * 193 / 201, 7 / 8),
        ("padded", 0.39, 0),
        ("nothing", 0, 0),
    ],
)
def test_each_case_agrees_with_stock_and_saves_its_share(name, tokens, patches):
    case = case_named(name)
    stock, ours = case.warm_up(STOCK), case.warm_up(ACCEL_COMPACT)
    assert all(any(values) for values in stock.answers)
    assert _largest_error(ours.answers, stock.answers) < 1e-4
    assert (stock.metrics, ours.note) == ({}, "")
    assert ours.metrics == pytest.approx({"tokens_saved": tokens, "patches_saved": patches}, abs=0.02)
    assert case.turn(ACCEL_COMPACT).seconds > 0


def test_a_batch_that_was_left_to_stock_is_not_timed():
    case = case_named("group", prompt=16)
    resident, _ = case._prepared(ACCEL_COMPACT)
    resident.model.model.language_model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(Unavailable, match=r"saved no tokens .*layers\.0"):
        case.warm_up(ACCEL_COMPACT)


def test_the_baseline_has_the_fused_loss_and_no_compaction():
    before = accel.status().compact
    assert case_named("group", prompt=16).warm_up(ACCEL_FUSED).metrics == {}
    assert accel.status().compact == before


def test_cases_that_match_nothing_are_refused(tmp_path, capsys):
    assert main(["bench", "compact", "--cases", "ppo", "--out", str(tmp_path / "run.json")])
    assert "no case has 'ppo' in its name" in capsys.readouterr().err


@pytest.mark.on_demand
def test_the_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe("qwen3_vl_moe")))
    options = f"--device cpu --model {tmp_path} --tokens 16 --new-tokens 2 --rounds 2 --cases Group,padded"
    assert main(["bench", "compact", *options.split(), "--out", str(tmp_path / "run.json")]) == 0
    rows = [row for row in result_file.load(tmp_path / "run.json").rows if row.implementation != "liger-tuned"]
    assert [row.case for row in rows] == ["group of 8"] * 3 + ["padded batch"] * 3
    assert {(len(row.seconds), row.failure, row.note) for row in rows} == {(2, "", "")}
    assert re.search(r"accel-compact .*x +[\d.]+x .* 78% +88%", capsys.readouterr().out)
