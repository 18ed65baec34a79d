"""Each Ascend chip gets what CANN lists for it. torch_npu reads the chip once, so each needs a process of its own."""

import subprocess
import sys

import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import compare, maker
from accel._models import tiny_model
from accel._registry._op import OPS
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.runner import subject
from accel.benchmarks.suites import counts
from helpers import (
    FUNCTIONS,
    TESTS,
    assert_close,
    fallbacks,
    first_sample,
    kernel_calls,
    kernels_for,
    on_demand,
    run_python,
)
from rigs.ascend_runtime import product

pytestmark = pytest.mark.rig("ascend")
on_current_chips = pytest.mark.skipif(product() not in ("A2", "A3", "950"), reason="the older chips have no bf16")

_ON_ANY_CHIP = {"lora_linear"}  # which is made of PyTorch's matmuls
_NORMS_AND_ROTARY = {"rms_norm", "rotary_mul", "norm_rotary_qk"}
_FOR_INFERENCE = {*_NORMS_AND_ROTARY, "add_rms_norm", "add_layer_norm", "swiglu", "linear_swiglu"}
_ALL = {*_FOR_INFERENCE, "attention", "varlen_attention", "cross_entropy", "experts", "decode_attention"}
_ALL |= {"prefix_attention", "linear_cross_entropy", *_ON_ANY_CHIP}
_IN_16_BITS = {"decode_attention", "linear_cross_entropy"}


def expected_ops(dtype, backward):
    if product() == "950" and dtype == torch.float32:
        return _ALL - {"experts", *_IN_16_BITS}
    if product() in ("A2", "A3", "950"):
        return _ALL - (_IN_16_BITS if dtype == torch.float32 else set())
    if dtype == torch.bfloat16:
        return _ON_ANY_CHIP
    if product() == "310P":
        return _ON_ANY_CHIP if backward else _ON_ANY_CHIP | _FOR_INFERENCE
    return _ON_ANY_CHIP | _NORMS_AND_ROTARY


def small_input(op, dtype):
    make = maker("npu", dtype)
    if op.name in _NORMS_AND_ROTARY:  # within the limits of JIT compilation
        return op.probe(make, 128, *[False, False] * (op.name == "norm_rotary_qk"))
    return first_sample(op, make)


def pytest_as(chip, monkeypatch, *arguments):
    monkeypatch.setenv("RIG_SOC", chip)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--rig=ascend",
        "--quiet",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        *arguments,
    ]
    done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "chip", [on_demand("Ascend910_9392"), "Ascend950PR_9599", "Ascend310P3", on_demand("Ascend910B")]
)
def test_as_another_chip(chip, monkeypatch, pytestconfig):
    pytest_as(chip, monkeypatch, f"{__file__}::TestThisChip", *["--on-demand"] * pytestconfig.option.on_demand)


@pytest.mark.on_demand
@pytest.mark.parametrize("chip", ["Ascend910_9392", "Ascend950PR_9599"])
def test_the_limits_as_another_chip(chip, monkeypatch):
    pytest_as(
        chip, monkeypatch, "backends/test_npu.py", "patches/transformers/test_attention.py", "-k", "not without_cann"
    )


class TestThisChip:
    @pytest.mark.parametrize(
        ("dtype", "backward"),
        [
            (torch.float16, False),
            on_demand(torch.float16, True),
            (torch.bfloat16, True),
            on_demand(torch.float32, True),
        ],
        ids=str,
    )
    def test_it_runs_the_ops_that_the_vendor_lists(self, dtype, backward):
        served = set()
        for op in (op for op in OPS.values() if kernels_for(op, "npu:0")):
            with kernel_calls("npu") as calls:
                compare(op, FUNCTIONS[op.name], small_input(op, dtype), backward=backward)
            if calls[op.name]:
                served.add(op.name)
            elif not (op.name in _IN_16_BITS and dtype == torch.float32):
                assert fallbacks(op.name) == {("unsupported", "the npu kernel")}
        assert served == expected_ops(dtype, backward)
        assert "off" not in {kernel.state for kernel in accel.status().kernels}
        assert [backend.reason for backend in accel.status().backends if backend.name == "npu"] == [""]

    @pytest.mark.parametrize(("width", "aligned"), [(32, True), (48, False)])
    def test_swiglu_on_rows_that_are_not_aligned(self, width, aligned):
        make = maker("npu", torch.float16)
        inputs = {"swiglu": make(2, 3, width), "linear_swiglu": (make(3, 64), *make(2, width, 64) / 8)}
        with kernel_calls("npu") as calls, torch.no_grad():
            for name, args in inputs.items():
                assert_close(FUNCTIONS[name](*args), OPS[name].reference(*args), 2e-3)
        refused = "swiglu" not in expected_ops(torch.float16, False) or (product() == "310P" and not aligned)
        assert set(calls) == (set() if refused else set(inputs))
        assert fallbacks("swiglu") == ({("unsupported", "the npu kernel")} if refused else set())

    @on_current_chips
    @pytest.mark.parametrize("model_type", [on_demand("qwen3_vl"), "qwen3_vl_moe"])  # whose first layer is dense
    def test_training_and_generation_give_stocks_results(self, model_type):
        model, padded = family_models.build(model_type).to("npu"), tiny_model.batch("npu")
        batches = [padded, padded | {"attention_mask": torch.ones_like(padded["attention_mask"])}]
        stock = [tiny_model.train_and_generate(model, batch) for batch in batches]
        accel.patch_all(strict=True)
        with kernel_calls("npu") as calls:
            assert_close([tiny_model.train_and_generate(model, batch) for batch in batches], stock, 1e-4)
        unused = {"swiglu", "lora_linear", "prefix_attention"} | (set() if model_type.endswith("moe") else {"experts"})
        assert set(calls) == expected_ops(torch.float32, True) - unused

    @on_current_chips
    @pytest.mark.parametrize("weights", [torch.bfloat16, on_demand(torch.float32)], ids=str)
    def test_generation_in_bf16_attends_by_the_inference_operator(self, weights):
        model, batch = family_models.build("qwen3_vl").to("npu", weights).eval(), tiny_model.batch("npu")

        def logits():
            with torch.autocast("npu", torch.bfloat16, enabled=weights == torch.float32):
                options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "output_logits": True}
                return model.generate(**batch, **options, return_dict_in_generate=True).logits

        stock = logits()
        accel.patch_all(only="generate", strict=True)
        with kernel_calls("npu") as calls:
            assert_close(logits(), stock, 2e-2)
        assert calls["decode_attention"] == 2 * len(model.model.language_model.layers)

    @on_current_chips
    def test_the_experts_train_in_bf16(self):
        """The 950's need it. They are patched alone, or a near tie would send a token to another expert."""
        model, batch = family_models.build("qwen3_vl_moe").to("npu", torch.bfloat16), tiny_model.batch("npu")
        stock = tiny_model.train(model, batch)
        accel.patch_all(only="experts", strict=True)
        with kernel_calls("npu") as calls:
            patched = tiny_model.train(model, batch)
        names = [name for name in stock if name == "logits" or ".experts." in name]
        assert_close([patched[name] for name in names], [stock[name] for name in names], 3e-2)
        assert calls["experts"] == 1
        assert not fallbacks()

    @on_current_chips
    def test_counts_of_an_8b_text_layer_in_training(self):
        model = subject.Subject.of("8B", subject.describe("8B"), 4096, torch.bfloat16)
        case = counts.CountCase("text layer, training", model, torch.device("npu:0"))
        case.turn(ACCEL)  # the first builds attention's causal mask
        turn = case.turn(ACCEL)
        assert not turn.note
        assert turn.metrics["launches"] == 52
        assert turn.metrics["bytes_saved"] == pytest.approx(571e6, rel=0.001), "verl saves 609 MB"


@pytest.mark.parametrize("name", ["Ascend310", "Ascend310B1"])
def test_an_older_chip_without_the_operators_is_not_taken_for_a_newer(monkeypatch, name):
    from accel.backends.npu.chips import chip

    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: name)
    assert not chip.__wrapped__(torch.device("npu:0")).has("npu_rms_norm")


def test_a_chip_newer_than_the_table_is_tried_and_said_to_be_unlisted():
    """torch_npu refuses a chip that it does not know, so a 950 goes by another name, and loses one operator."""
    code = """
        import accel, torch
        from accel._dispatch._accuracy import compare, maker
        from accel._registry._op import OPS
        from helpers import FUNCTIONS, first_sample
        from rigs import ascend_device, ascend_operators

        ascend_device.install()
        torch.npu.get_device_name = lambda device=None: "Ascend990"
        del ascend_operators.npu_add_layer_norm
        for op in OPS.values():
            compare(op, FUNCTIONS[op.name], first_sample(op, maker("npu", torch.bfloat16)), backward=True)
        status = accel.status()
        print(*sorted(k.op for k in status.kernels if k.backend == "npu" and k.state == "active" and k.calls))
        print(*(k.op for k in status.kernels if k.state == "off"))
        print(*(f"{b.state}: {b.reason}" for b in status.backends if b.name == "npu"))
    """
    active, off, backend = run_python(code, RIG_SOC="Ascend950PR_9599")[0].splitlines()[-3:]
    assert (active.split(), off) == (sorted(_ALL - {"add_layer_norm"}), "add_layer_norm")
    assert backend.startswith("available: Ascend990 is an unlisted chip")
