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
from accel.benchmarks import compact_suite, result_file
from accel.benchmarks.compact_batches import Shapes, batch_of
from accel.benchmarks.race import _largest_error
from accel.benchmarks.subject import Subject


def tiny(tokens):
    return Subject.of("tiny", tiny_model.describe(), tokens, torch.float32)


def case_named(name, prompt=193, answer=8):
    return next(case for case in compact_suite.cases(tiny(prompt), answer, torch.device("cpu")) if name in case.name)


@pytest.fixture(autouse=True)
def fresh_models():
    """Building a model is what patches for its contender."""
    compact_suite._resident.cache_clear()


@pytest.mark.parametrize(("prompt", "answer"), [(193, 32), (768, 200)])
def test_the_batches_have_the_stated_shapes(prompt, answer):
    shapes, config = Shapes(tiny(prompt), answer), new_config(tiny_model.describe())
    group, mixed = batch_of(shapes.group(), config), batch_of(shapes.mixed(), config)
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
    stock, ours = case.warm_up("stock"), case.warm_up("accel-compact")
    assert all(any(values) for values in stock.answers)
    assert _largest_error(ours.answers, stock.answers) < 1e-4
    assert (stock.metrics, ours.note) == ({}, "")
    assert ours.metrics == pytest.approx({"tokens_saved": tokens, "patches_saved": patches}, abs=0.02)
    assert case.turn("accel-compact").seconds > 0


def test_a_batch_that_was_left_to_stock_is_not_timed():
    case = case_named("group", prompt=16)
    resident, _ = compact_suite._prepared(case, "accel-compact")
    resident.model.model.language_model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(Unavailable, match=r"left to stock .*layers\.0 has a hook"):
        case.warm_up("accel-compact")


def test_the_baseline_has_the_fused_loss_and_no_compaction():
    before = accel.status().compact
    assert case_named("group", prompt=16).warm_up("accel-fused").metrics == {}
    assert accel.status().compact == before


def test_cases_that_match_nothing_are_refused(tmp_path, capsys):
    assert main(["bench", "compact", "--cases", "ppo", "--out", str(tmp_path / "run.json")])
    assert "no case has 'ppo' in its name" in capsys.readouterr().err


@pytest.mark.on_demand
def test_the_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe("qwen3_vl_moe")))
    options = f"--device cpu --model {tmp_path} --tokens 16 --new-tokens 2 --rounds 2 --cases Group,padded"
    assert main(["bench", "compact", *options.split(), "--out", str(tmp_path / "run.json")]) == 0
    rows = [row for row in result_file.load(tmp_path / "run.json").rows if row.contender != "liger-tuned"]
    assert [row.case for row in rows] == ["group of 8"] * 3 + ["padded batch"] * 3
    assert {(len(row.seconds), row.failure, row.note) for row in rows} == {(2, "", "")}
    assert re.search(r"accel-compact .*x +[\d.]+x .* 78% +88%", capsys.readouterr().out)
