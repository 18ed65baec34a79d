"""The counts of full-size layers, against stock's and the peers', and how the counter bills an operator."""

import json
import subprocess
import sys

import pytest
import torch

from accel._cli import main
from accel._models import tiny_model
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.implementations.verl import VERL
from accel.benchmarks.runner import result_file, subject
from accel.benchmarks.runner.counter import counting
from accel.benchmarks.suites import counts
from helpers import TESTS, run_python


def on_any_torch(bytes_moved):
    """Stock's backward moves 0.4 GB less in torch 2.16."""
    return pytest.approx(bytes_moved, abs=0.5e9)


def test_counts_of_an_8b_layer():
    """In a process of its own, since counting puts the CUDA backend in the CPU's place."""
    pytest.importorskip("triton")
    out, _ = run_python("""
        import json, torch
        from accel.benchmarks.implementations.ours import ACCEL
        from accel.benchmarks.implementations.stock import STOCK
        from accel.benchmarks.suites import counts
        from accel.benchmarks.runner import subject

        model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16)
        works = "training", "decoding"
        cases = [counts.CountCase(f"text layer, {work}", model, torch.device("cpu")) for work in works]
        stock, ours = ([case.turn(implementation) for case in cases] for implementation in (STOCK, ACCEL))
        assert not any(turn.note for turn in ours), ours
        print(json.dumps([{name: [n, b.metrics[name]] for name, n in a.metrics.items()} for a, b in zip(stock, ours)]))
    """)
    training, decoding = json.loads(out)
    assert training["launches"] == [157, 42]
    assert training["bytes_moved"] == [on_any_torch(10.2e9), pytest.approx(1.98e9, rel=0.03)]
    assert training["bytes_saved"] == pytest.approx([882e6, 563e6], rel=0.01)
    assert training["host_syncs"] == [0, 0]

    assert decoding["launches"] == [56, 9]
    assert decoding["cache_bytes_copied"] == [2 * 4098 * 8 * 128 * 2, 0]  # keys and values, with two new tokens
    assert decoding["bytes_moved"][1] < 1e6  # so neither the cache nor the weights
    assert decoding["syncs_in_model"] == [0, 0]


def test_the_experts_weights_count_as_matmul_in_decoding():
    pytest.importorskip("triton")
    out, _ = run_python("""
        import torch
        from accel.benchmarks.implementations.ours import ACCEL
        from accel.benchmarks.suites import counts
        from accel.benchmarks.runner import subject

        model = subject.Subject.of("30B-A3B", subject.describe("30B-A3B"), 256, torch.bfloat16)
        turn = counts.CountCase("text layer, decoding", model, torch.device("cpu")).turn(ACCEL)
        assert not turn.note, turn
        print(turn.metrics["launches"], turn.metrics["bytes_moved"])
    """)
    launches, bytes_moved = map(float, out.split())
    assert launches == 15
    assert bytes_moved < 1e6  # the experts have 1.2 GB


def lora_counts(device):
    """Stock's and accel's, without dropout and then with it."""
    pytest.importorskip("peft")
    out, _ = run_python(f"""
        import json, torch
        from accel.benchmarks.implementations.ours import ACCEL
        from accel.benchmarks.implementations.stock import STOCK
        from accel.benchmarks.suites import counts
        from accel.benchmarks.runner import subject

        if {device!r} != "cpu":
            from rigs import ascend_device
            ascend_device.install()
        model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16)
        cases = [counts.CountCase(name, model, torch.device({device!r})) for name in counts._LORA]
        stock, ours = ([case.turn(implementation) for case in cases] for implementation in (STOCK, ACCEL))
        assert not any(turn.note for turn in ours), ours
        print(json.dumps([[a.metrics, b.metrics] for a, b in zip(stock, ours)]))
    """)
    return json.loads(out.splitlines()[-1])  # torch_npu prints a warning first


def test_counts_of_an_8b_layer_with_lora():
    pytest.importorskip("triton")
    (stock, ours), (stock_with_dropout, ours_with_dropout) = lora_counts("cpu")
    assert (stock["bytes_moved"], stock["bytes_saved"]) == (on_any_torch(16.5e9), pytest.approx(911e6, rel=0.01))
    assert ours["bytes_moved"] <= 2.0e9
    assert ours["bytes_saved"] <= 470e6

    # On a GPU, dropout reads and writes fp32 and a mask, in each direction, and saves only the mask.
    dropped = 4096 * (6 * 4096 + 12288)
    assert stock_with_dropout["bytes_moved"] - stock["bytes_moved"] == 2 * (4 + 4 + 1) * dropped
    assert stock_with_dropout["bytes_saved"] - stock["bytes_saved"] == dropped
    assert ours_with_dropout["bytes_moved"] <= 3.55e9  # 3.44 GB, and the parts of split sums
    assert ours_with_dropout["bytes_saved"] <= 620e6


@pytest.mark.rig("ascend")
@pytest.mark.on_demand
def test_counts_of_an_8b_layer_under_verls_patch():
    """In a process of its own, since verl cannot undo its patch."""
    out, _ = run_python("""
        import json, torch
        from rigs import ascend_device
        ascend_device.install()
        from accel.benchmarks.implementations.ours import ACCEL
        from accel.benchmarks.implementations.verl import VERL_WITH_ACCEL
        from accel.benchmarks.suites import counts
        from accel.benchmarks.runner import subject

        model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16)
        case = counts.CountCase("text layer, training", model, torch.device("npu:0"))
        turns = [case.turn(implementation) for implementation in (ACCEL, VERL_WITH_ACCEL)]
        assert not any(turn.note for turn in turns), turns
        print(json.dumps([turn.metrics for turn in turns]))
    """)
    alone, beside_verl = json.loads(out.splitlines()[-1])
    assert beside_verl == alone
    assert beside_verl["bytes_moved"] <= 2.65e9, "verl moves 4.3 GB"


@pytest.mark.rig("ascend")
def test_counts_of_an_8b_layer_with_lora_on_an_npu():
    (stock, ours), (stock_with_dropout, ours_with_dropout) = lora_counts("npu:0")
    assert ours["bytes_moved"] <= 5.5e9, "verl moves 10.4 GB"
    assert ours_with_dropout["bytes_moved"] <= 10.5e9, "verl moves 13.1 GB"
    assert ours["bytes_saved"] < stock["bytes_saved"] / 2
    assert ours_with_dropout["bytes_saved"] < stock_with_dropout["bytes_saved"] / 2


@pytest.mark.rig("ascend")
@pytest.mark.parametrize(
    ("name", "verls_bytes", "most_bytes", "most_peak"),
    [
        ("reference pass", 2.5e9, 4e9, 0.5e9),
        ("with entropy", 26.1e9, 23.5e9, 0.6e9),
        ("update", 7.5e9, 11e9, 3.8e9),
        ("update with entropy", 31.1e9, 33.5e9, 3.8e9),
    ],
)
def test_counts_of_an_8b_heads_logprobs_on_an_npu(name, verls_bytes, most_bytes, most_peak):
    model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16)
    case = counts.LogprobsCase(f"log-probs, {name}", model, torch.device("npu:0"))
    verls, ours = case.turn(VERL), case.turn(ACCEL)
    assert verls.metrics["bytes_moved"] == pytest.approx(verls_bytes, abs=0.05e9)
    assert not ours.note
    assert ours.metrics["bytes_moved"] <= most_bytes
    assert ours.metrics["peak_bytes"] <= most_peak
    assert ours.metrics["host_syncs"] == 1 + (name == "update with entropy")


@pytest.mark.rig("ascend")
@pytest.mark.parametrize(
    ("run", "launches", "bytes_per_element"),
    [
        (lambda total, a: total.addmm_(a, a), 4, 24),
        (lambda total, a: torch.addmm(total, a, a), 4, 24),
        (lambda total, a: total.add_(a @ a), 2, 6),
        (lambda total, a: torch.addmm(total[0], a, a), 1, 0),
        (lambda total, a: torch.addmm(total, a, a, beta=0), 1, 0),
        (lambda total, a: torch.ops.aten.matmul_backward(total, a, a, [True, True]), 2, 0),
    ],
    ids=["addmm_", "addmm", "mm and add_", "a bias", "no sum", "two gradients"],
)
def test_matmuls_are_billed_as_cann_runs_them(run, launches, bytes_per_element):
    total, a = torch.empty(2, 512, 512, dtype=torch.bfloat16, device="npu")
    with counting(torch.nn.Linear(1, 1, device="npu")) as totals:
        run(total, a)
    assert (totals["launches"], totals["bytes_moved"]) == (launches, bytes_per_element * total.numel())


def test_only_the_syncs_inside_the_model_count_as_such():
    tiny = subject.Subject.of("tiny", tiny_model.describe(), 32, torch.float32)
    model = tiny.build(STOCK, torch.device("cpu")).eval()
    batch = tiny.batch(model.config, torch.device("cpu"))
    before = counts._count_a_token(model, batch)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * bool(logits.new_ones(())))
    after = counts._count_a_token(model, batch)
    assert before["host_syncs"] > before["syncs_in_model"]  # the loop asks whether to stop
    assert after["syncs_in_model"] == before["syncs_in_model"] + 1


def test_attention_counts_as_a_launch_and_moves_no_bytes():
    q = torch.ones(256, 8, 64, dtype=torch.bfloat16, device="meta")
    cu_seqlens = torch.empty(2, dtype=torch.int32, device="meta")
    with counting(torch.nn.Linear(1, 1, device="meta")) as totals:
        torch.ops.aten._flash_attention_forward(q, q, q, cu_seqlens, cu_seqlens, 256, 256, 0.0, False, False)
    assert (totals["launches"], totals["bytes_moved"]) == (1, 0)


def rows_of(path):
    return {(row.case, row.implementation): row for row in result_file.load(path).rows}


def assert_ahead_of(peer, rows):
    assert {row.failure for row in rows.values()} == {""}
    assert {row.note for (_, implementation), row in rows.items() if implementation == "accel"} == {""}
    for case in {case for case, _ in rows if not case.startswith("log-probs")}:  # which have targets of their own
        ours, theirs = rows[case, "accel"].metrics, rows[case, peer].metrics
        assert ours["launches"] < theirs["launches"], case
        assert ours["bytes_moved"] < theirs["bytes_moved"], case
        assert ours["host_syncs"] <= theirs["host_syncs"], case


@pytest.mark.on_demand
def test_counts_against_liger(tmp_path):
    command = "bench counts --device cpu --layers 1 --baselines liger,accel --out"
    assert main([*command.split(), str(tmp_path / "run.json")]) == 0
    rows = rows_of(tmp_path / "run.json")
    assert_ahead_of("liger", rows)
    assert [
        rows["text layer, training", implementation].metrics["launches"] for implementation in ("stock", "liger")
    ] == [
        157,
        53,
    ]


@pytest.mark.rig("ascend")
@pytest.mark.on_demand
def test_counts_against_verl(tmp_path):
    pytest.importorskip("matplotlib")
    # With fewer layers, the default loss's copy of the logits outweighs what they save.
    command = f"{TESTS}/rigs/ascend_device.py {sys.executable} -m accel bench counts --device npu --layers 3 --out"
    subprocess.run([sys.executable, *command.split(), tmp_path / "run.json"], check=True)
    assert_ahead_of("verl", rows_of(tmp_path / "run.json"))
