"""The generate suite's cases of speculation, at tiny sizes. Nothing here asserts a speed."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

import accel
from accel._cli import new_parser
from accel._models import tiny_inputs, tiny_model
from accel._support._log import Unavailable
from accel.benchmarks.implementations.drafts import ACCEL_DRAFTS, STOCK_DRAFTS
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import BenchmarkPlan, report
from accel.benchmarks.runner.result_file import Results, Row
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites.generate.speculation import ArrangedCase, trained_cases

CPU = torch.device("cpu")
ARRANGED = ArrangedCase("arranged", Subject.of("tiny", tiny_model.describe(), 32, torch.bfloat16), CPU, 13)


def test_the_arranged_model_counts_and_makes_three_tokens_a_round():
    for implementation in (STOCK, ACCEL_DRAFTS):
        assert ARRANGED.warm_up(implementation).answers == [list(range(2, 15))]
    metrics = ARRANGED.turn(ACCEL_DRAFTS).metrics
    assert (metrics["tokens_per_round"], metrics["drafted_rounds"]) == (3, 1)


def test_stocks_speculation_does_not_pass_for_accels(monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "speculation")
    with pytest.raises(Unavailable, match="ACCEL_SKIP"):
        replace(ARRANGED, subject=replace(ARRANGED.subject, tokens=16)).warm_up(ACCEL_DRAFTS)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """On a tiny Llama in place of the download."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=263, **sizes)).save_pretrained(folder)
    tokenizer = tiny_inputs.byte_level_processor().tokenizer
    tokenizer.chat_template = "{{ messages[0].content[:100 + messages[0].content | length % 7] }}"
    tokenizer.save_pretrained(folder)
    plan = BenchmarkPlan(new_parser().parse_args(["bench", "--device=cpu", "--new-tokens=24"]))
    return [replace(case, subject=replace(case.subject, label=str(folder))) for case in trained_cases(plan)]


def test_a_padded_batch_has_stocks_tokens_where_stocks_lookup_raises(cases):
    case = cases[1]
    expected = case.warm_up(STOCK).answers
    with pytest.raises(Unavailable, match="batch"):
        case.warm_up(STOCK_DRAFTS)
    assert case.warm_up(ACCEL_DRAFTS).answers == expected
    with case.prepared(ACCEL_DRAFTS) as (_, batch):
        assert (batch["attention_mask"][:, 0].min(), batch["attention_mask"][:, -1].min()) == (0, 1)


@pytest.mark.parametrize("index", [2, 3], ids=["lookup", "assistant"])
def test_the_rejected_drafts_are_made_and_never_accepted(cases, index):
    expected = cases[index].warm_up(STOCK).answers
    assert cases[index].warm_up(ACCEL_DRAFTS).answers == expected
    totals = accel.status().speculation
    assert totals.drafted_tokens > totals.accepted_tokens == 0


def test_the_table_compares_with_accels_plain_decoding():
    rows = [
        Row("generate", "copying", "s", "stock", [0.04], {"tokens": 1}),
        Row("generate", "copying", "s", "accel", [0.02], {"tokens": 1}),
        Row("generate", "copying", "s", "accel-drafts", [0.005], {"tokens": 1, "tokens_per_round": 7.5}),
    ]
    text = re.sub(r"  +", " | ", report.as_text(Results("", "", {}, {}, rows, complete=True)))
    assert "| speed-up over accel | tokens per round\n" in text
    assert "| 8.00x | 200.0 | 4.00x | 7.50" in text
