"""The generate suite's rollout, short answers, QLoRA, sampling and llama.cpp. Nothing here asserts a speed."""

import json
from dataclasses import replace

import pytest
import torch

import accel
from accel._cli import main, new_parser
from accel._models import tiny_model
from accel._support._log import Unavailable
from accel.benchmarks.implementations import llama_cpp
from accel.benchmarks.implementations.ours import ACCEL, ACCEL_COMPACT
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import result_file, subject
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.runner.subject import SMOLLM2, Subject, TextSubject
from accel.benchmarks.suites.generate import AnswerCase, QloraCase, RolloutCase, TextCase
from accel.benchmarks.suites.generate.sampling import sampling_cases

CPU = torch.device("cpu")
TINY = Subject.of("tiny", tiny_model.describe(), 32, torch.float32)
SMALL_LLAMA = SMOLLM2 | {"num_hidden_layers": 2, "vocab_size": 512}


def answers_of(case, implementation):
    resident, batch = case._prepared(implementation)
    with resident.on_device():
        return case.generate(resident, batch, case.lengths)[:, batch["input_ids"].shape[1] :]


def test_a_rollout_is_uneven_padded_and_the_same_for_all():
    pytest.importorskip("peft")
    case = RolloutCase("rollout", TINY, CPU, 8)
    expected, stock = case.warm_up(STOCK).answers, answers_of(case, STOCK)
    is_finished = torch.arange(8) >= torch.tensor(case.lengths)[:, None]
    assert not stock[is_finished].any()
    assert (stock[~is_finished] != 0).float().mean() > 0.9
    assert len(stock[:8, 0].unique()) > 1  # a group's answers differ
    for implementation in (ACCEL, ACCEL_COMPACT):
        accel.unpatch_all()
        turn = case.warm_up(implementation)
        assert _largest_error(turn.answers, expected) < 1e-4
        assert turn.metrics["tokens"] == (~is_finished).sum()
        assert torch.equal(answers_of(case, implementation), stock)
    assert turn.metrics["tokens_saved"] > 0.75
    assert case.turn(ACCEL_COMPACT).seconds


def test_nearly_half_of_a_rollouts_steps_are_for_finished_rows():
    lengths = RolloutCase("rollout", TINY, CPU, 256).lengths
    assert (len(lengths), min(lengths), max(lengths), sum(lengths)) == (32, 32, 256, 0.5625 * 32 * 256)
    assert lengths != sorted(lengths)


def test_a_short_answer_stops_long_before_its_limit():
    case = AnswerCase("answer", TINY, CPU, 3)
    assert answers_of(case, STOCK).shape == (1, 3)
    expected = case.warm_up(STOCK).answers
    assert _largest_error(case.warm_up(ACCEL).answers, expected) < 1e-4
    assert case.turn(ACCEL).seconds


def test_qlora_has_4_bit_projections():
    pytest.importorskip("peft")
    bitsandbytes = pytest.importorskip("bitsandbytes")
    case = QloraCase("QLoRA", TINY, CPU, 2, 2, 4)
    expected = case.warm_up(STOCK).answers
    in_bf16 = bitsandbytes.functional.has_avx512bf16()  # with which its kernel rounds the activations
    assert _largest_error(case.warm_up(ACCEL).answers, expected) < (3e-2 if in_bf16 else 1e-4)
    assert case.turn(ACCEL).seconds
    adapted = [module for module in case._prepared(ACCEL)[0].model.modules() if hasattr(module, "base_layer")]
    assert [type(module.base_layer) for module in adapted] == [bitsandbytes.nn.Linear4bit] * 2 * 7
    assert {type(module).__name__ for module in adapted} == {"Linear4bit"}


def test_qlora_says_what_it_lacks(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(subject, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"bitsandbytes is not installed$"):
        QloraCase("QLoRA", TINY, CPU, 2, 2, 4).warm_up(STOCK)


def test_sampling_draws_stocks_tokens():
    plan = BenchmarkPlan(new_parser().parse_args(["bench", "--device", "cpu", "--vocab", "4096"]))
    for case in sampling_cases(plan, TINY):
        accel.unpatch_all()
        stock, ours = case.warm_up(STOCK), case.warm_up(ACCEL)
        assert (ours.answers, ours.note) == (stock.answers, "")
        assert any(patch.has_run for patch in accel.status().patches if patch.name == "sampling")
        assert case.turn(ACCEL).seconds


def test_a_text_model_is_a_subject():
    case = TextCase("text", TextSubject.of("small", SMALL_LLAMA, 16, torch.float32), CPU, 4, 4, 4)
    assert case.batch(None)["attention_mask"].tolist() == [[0] * n + [1] * (16 - n) for n in range(4)]
    expected = case.warm_up(STOCK).answers
    assert _largest_error(case.warm_up(ACCEL).answers, expected) < 1e-4
    whole = replace(case, subject=TextSubject.of("SmolLM2", SMOLLM2, 16, torch.bfloat16), rows=1)
    assert whole.work["bytes"] == pytest.approx(2 * 134.5e6, rel=0.003)


def test_a_build_without_the_cpus_instructions_is_refused():
    flags = {"sse3", "avx", "avx2", "fma"}
    built = llama_cpp.features_of("CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | FMA = 1 | OPENMP = 1 | ", flags)
    assert built == ["SSE3", "AVX", "AVX2", "FMA", "OPENMP"]
    for info in ("CPU : SSE3 = 1 | ", "AVX = 1 | AVX2 = 0 | FMA = 1 | "):
        with pytest.raises(Unavailable, match="AVX2"):
            llama_cpp.features_of(info, flags)


@pytest.fixture
def _with_llama_cpp():
    if absence := llama_cpp.LLAMA_CPP_F16.why_absent("cpu"):
        pytest.skip(absence)


@pytest.mark.on_demand
@pytest.mark.usefixtures("_with_llama_cpp")
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("model", [TINY, TextSubject.of("small", SMALL_LLAMA, 32, torch.float32)], ids=["VL", "Llama"])
def test_llama_cpp_runs_the_same_model(model, rows):
    """In f16 beside fp32, which is close enough to show a wrong RoPE."""
    case = TextCase("text", model, CPU, rows, 3, 16)
    in_16_bits = replace(case, subject=replace(model, dtype=torch.float16))
    assert _largest_error(llama_cpp.LLAMA_CPP_F16.warm_up(in_16_bits).answers, case.warm_up(STOCK).answers) < 3e-3
    with pytest.raises(Unavailable, match="bf16 or fp16"):
        llama_cpp.LLAMA_CPP_F16.warm_up(case)


@pytest.mark.on_demand
@pytest.mark.usefixtures("_with_llama_cpp")
def test_the_command_beside_llama_cpp(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe()))
    arguments = f"bench generate --device cpu --model {tmp_path} --cases text --rows 1,3 --new-tokens 5 --rounds 1"
    assert main([*arguments.split(), "--out", str(tmp_path / "run.json")]) == 0
    rows = [row for row in result_file.load(tmp_path / "run.json").rows if row.implementation.startswith("llama.cpp")]
    assert [(len(row.seconds), row.failure) for row in rows] == [(1, "")] * 4
    assert all(row.metrics["error"] < 0.03 and "built with" in row.note for row in rows)
    assert "over llama.cpp-f16" in capsys.readouterr().out
