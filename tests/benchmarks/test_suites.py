"""The suites really run, at tiny sizes. Nothing here asserts a speed."""

import collections
import json
import re
import types
from dataclasses import replace

import pytest
import torch

import accel
import rollout
from accel._cli import main
from accel._models import tiny_model
from accel._models._released import RELEASED
from accel._registry._op import OPS
from accel._support._log import Unavailable
from accel.benchmarks.implementations.liger import LIGER
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.implementations.stock import COMPILED, HUB_KERNELS, PYTORCH, STOCK
from accel.benchmarks.implementations.verl import VERL
from accel.benchmarks.runner import profile, result_file, subject
from accel.benchmarks.runner.run import _largest_error, implementations_of
from accel.benchmarks.suites import models, ops
from accel.plugin import NoGain
from helpers import is_too_old_for, kernel_calls, kernels_for, lacks_tensor_cores, on_demand, run_python


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(tiny_model.describe("qwen3_vl_moe")))
    return tmp_path / "tiny"


def bench(folder, arguments):
    path = folder / "run.json"
    assert main(["bench", "--device", "cpu", "--out", str(path), *arguments.split()]) == 0
    run = result_file.load(path)
    assert run.complete
    assert arguments in run.command
    assert run.versions["torch"] == torch.__version__
    return {(row.case, row.implementation): row for row in run.rows}


@pytest.mark.parametrize("names", [["rms_norm", "swiglu"], on_demand(list(OPS))], ids=["two ops", "every op"])
def test_ops_and_models(folder, capsys, monkeypatch, names):
    monkeypatch.setattr(ops, "OPS", {name: OPS[name] for name in names})
    options = "--layers 1 --tokens 32 --rounds 2 --baselines pytorch,liger,accel --peak-tflops 1"
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # so that the workers, too, are offered `linear`
    rows = bench(folder, f"ops models --model {folder} {options}")
    timed = [n for n in names if n != "experts" and (not OPS[n].optional or kernels_for(OPS[n], "cpu"))]
    timed = [n for n in timed if n not in ops._ATTENTIONS]  # which the CPU leaves to PyTorch in fp32
    timed = [n for n in timed if n not in ("conv_step", "delta_rule_step")]  # which are timed at one token only
    op_cases = [f"{op} {direction}" for op in timed for direction in ("forward", "forward + backward")]
    absent = {f"{n} forward + backward" for n in timed if not OPS[n].differentiable}
    assert {case for case, _ in rows} == {*op_cases, *models.WORKLOADS} - absent
    for (case, implementation), row in rows.items():
        assert (len(row.seconds), row.failure) == (
            (0, "Liger has no CPU kernels") if implementation == "liger" else (2, "")
        )
        assert bool(row.note) == ((case, implementation) == ("decode", "accel"))  # on the graph's capture
    assert ("rms_norm forward", "pytorch") in rows
    # Gate, up and the result; then their gradients, and gate and up again.
    assert [rows[case, "accel"].metrics["bytes"] for case in op_cases[2 * timed.index("swiglu") :][:2]] == [
        tensors * 32 * 48 * 4 for tensors in (3, 8)
    ]
    step = rows["fine-tuning step", "accel"]
    assert step.size == "tiny, 1+1 layers (text+vision), vocabulary 263; 32 tokens with 2 x 16 patches; fp32"
    assert step.metrics["flops"] > rows["LoRA step", "accel"].metrics["flops"]
    assert step.metrics["peak_bytes"] > 0
    assert re.search(r"prefill +stock .* \d+\.\d%", capsys.readouterr().out)


def test_the_ops_of_decoding_are_timed_forward_at_their_sizes(add_plugin):
    kernels = [accel.Kernel(name, OPS[name].reference) for name in ("decode_attention", "linear_qkv")]
    add_plugin(accel.Backend("new", "cpu", lambda: kernels))
    cases = ops.cases([tiny_model.describe()], [1, 32, 256], torch.device("cpu"), torch.float32)
    cases = [case for case in cases if not OPS[case.op].differentiable and case.op not in ("dropout_mask", "digest")]
    assert {(case.name, case.tokens) for case in cases} == {
        ("conv_step forward", 1),
        ("delta_rule_step forward", 1),
        ("decode_attention forward", 32),
        ("decode_attention forward", 256),
        ("shared_decode_attention forward", 32),
        ("shared_decode_attention forward", 256),
        *(
            (f"{op} forward", n)
            for op in ("linear_qkv", "lora_add", "lora_add_qkv", "lora_add_swiglu")
            for n in (1, 32)
        ),
    }
    for case in cases:
        assert _largest_error(case.warm_up(ACCEL).answers, case.warm_up(STOCK).answers) < 1e-4


def test_each_round_of_the_varying_step_has_new_lengths(monkeypatch):
    def train_step(model, batch, *args):
        seen.append((batch["input_ids"].shape[1], len(batch["pixel_values"])))
        return subject.train_step(model, batch, *args)

    seen, tiny = [], subject.Subject.of("tiny", tiny_model.describe(), 256, torch.float32)
    monkeypatch.setattr(models, "train_step", train_step)
    fixed, varying = (models.StepCase(name, tiny, torch.device("cpu"), None) for name in models.WORKLOADS[2:4])
    turns = [varying.warm_up(STOCK), varying.turn(STOCK), varying.turn(STOCK), fixed.turn(STOCK)]
    assert seen == [(255, 224), (254, 192), (253, 160), (256, 256)]
    assert [turn.metrics["tokens"] for turn in turns] == [255, 254, 253, 256]


@pytest.mark.parametrize("name", [name for name in models.WORKLOADS if name.startswith("fp32 LoRA")])
def test_lora_as_users_run_it(name):
    pytest.importorskip("peft")
    tiny = subject.Subject.of("tiny", tiny_model.describe(), 64, torch.bfloat16)
    released, case = (models.StepCase(each, tiny, torch.device("cpu"), None) for each in ("LoRA step", name))
    for each, dtype in ((released, torch.bfloat16), (case, torch.float32)):
        model = each.resident(STOCK, lora=each.lora).model
        assert {p.dtype for p in model.parameters() if p.requires_grad} == {dtype}

    calls, adapter = [], model.model.model.language_model.layers[0].self_attn.q_proj.lora_A["default"]
    adapter.register_forward_hook(lambda module, args, low: calls.append((low.dtype, bool((args[0] == 0).any()))))
    stock = case.warm_up(STOCK).answers
    assert calls == [(torch.bfloat16, "dropout" in name)] * (2 if "checkpointing" in name else 1)

    ours = case.warm_up(ACCEL)
    assert not ours.note
    assert _largest_error(ours.answers, stock) < 0.05  # other masks would give about 0.3
    accel.patch_all(skip="lora")
    with pytest.raises(Unavailable, match="the LoRA layers fell back to stock"):
        case.warm_up(ACCEL)


def test_matmuls_that_are_left_to_stock_have_no_case(add_plugin, monkeypatch):
    from accel.backends.cpu.linear import DECODING_KERNEL

    add_plugin(accel.Backend("native", "cpu", lambda: [DECODING_KERNEL]))
    monkeypatch.setenv("ACCEL_SKIP", "cpu")
    monkeypatch.setattr("accel.backends.cpu.build.has_fma", lambda: True)
    for dtype, expected in ((torch.float32, [1]), (torch.bfloat16, [])):
        cases = ops.cases([tiny_model.describe()], [1, 256], torch.device("cpu"), dtype)
        assert [case.tokens for case in cases if case.op == "linear"] == expected


def test_a_kernel_that_would_gain_nothing_says_why(add_plugin):
    kernel = accel.Kernel("linear_qkv", OPS["linear_qkv"].reference, refuses=lambda *args: NoGain("stock is as fast"))
    add_plugin(accel.Backend("new", "cpu", lambda: [kernel, kernel]))
    cases = ops.cases([tiny_model.describe()], [1], torch.device("cpu"), torch.float32)
    with pytest.raises(Unavailable, match=r"^it falls back to stock.* \(stock is as fast\)$"):
        next(case for case in cases if case.op == "linear_qkv").warm_up(ACCEL)


def test_the_hubs_kernels_are_a_baseline_only_if_some_are_in_use():
    model = torch.nn.Sequential(torch.nn.SiLU())
    with pytest.raises(Unavailable, match="no kernel for this model"):
        HUB_KERNELS.prepare(model)
    assert model.use_kernels
    model[0].forward = types.MethodType(lambda self, x: x, model[0])  # as `kernelize` does
    HUB_KERNELS.prepare(model)


@pytest.fixture(autouse=True)
def _allocator_untouched(monkeypatch):
    monkeypatch.setattr(ops, "_set_up_process", lambda device: None)


@pytest.mark.rig("vllm")
@pytest.mark.on_demand
def test_the_vllm_suite(tmp_path):
    if rollout.is_vllm_0_23():
        pytest.skip("its torch fails to compile the stock model for a CPU")
    (tmp_path / "config.json").write_text(json.dumps(tiny_model.describe()))
    bench(tmp_path, f"vllm --model {tmp_path} --tokens 32 --rounds 1")
    rows = result_file.load(tmp_path / "run.json").rows
    assert [(row.failure, len(row.seconds)) for row in rows] == [("", 1)] * 8
    assert "add_layer_norm, add_rms_norm, norm_rotary_qk, rms_norm, rotary_qk, swiglu" in rows[1].note
    assert rows[-1].note == "kernels that ran: add_layer_norm, rotary_qk"  # the text model is left to Inductor
    assert all(row.metrics["first_token_seconds"] > 0 for row in rows)
    assert "| first token |" in (tmp_path / "run.md").read_text()


def op_cases(target):
    cases = ops.cases([tiny_model.describe()], [2], torch.device(target.device), torch.float32)
    no_fp32 = ("varlen_attention", "prefix_attention", "decode_attention", "linear_qkv", "linear_gelu")
    no_fp32 += ("lora_down", "lora_down_grad")  # each on some backend
    return [replace(case, dtype=torch.float16) if case.op in no_fp32 else case for case in cases]


def assert_agrees(case, implementation):
    tolerance = 1e-5 if case.dtype == torch.float32 else 2e-3
    assert _largest_error(case.warm_up(implementation).answers, case.warm_up(STOCK).answers) < tolerance


def test_accels_rows_come_from_its_kernels(target, monkeypatch):
    for case in op_cases(target):
        of_several_rows = case.op == "linear_qkv" and lacks_tensor_cores(target.device)
        if of_several_rows or is_too_old_for(case.op, target.device):
            continue
        with kernel_calls(target.backend) as calls:
            assert_agrees(case, ACCEL)
        assert calls.total() > 0
        if PYTORCH in implementations_of(ops.SUITE, case):
            assert_agrees(case, PYTORCH)
    monkeypatch.setenv("ACCEL_SKIP", target.backend)
    accel.patch_all()
    with pytest.raises(Unavailable, match=r"none of accel's kernels ran.*ACCEL_SKIP"):
        op_cases(target)[0].warm_up(ACCEL)


def test_the_compiled_baseline_is_compiled():
    case = next(ops.cases([tiny_model.describe()], [1], torch.device("cpu"), torch.float32))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend="eager"):
        case.warm_up(COMPILED)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1


PEERS_HAVE = {"rms_norm", "add_rms_norm", "swiglu", "linear_swiglu", "rotary_qk", "norm_rotary_qk"}


@pytest.mark.rig("triton")
def test_ligers_own_code_is_the_baseline_on_a_gpu(target, monkeypatch):
    import triton.language as tl

    from rigs.triton_interpreter import launches

    for module in ("rms_norm", "fused_add_rms_norm", "layer_norm"):  # the interpreter has no libdevice
        monkeypatch.setattr(f"liger_kernel.ops.{module}.rsqrt", lambda x: tl.rsqrt(x))
    for case in op_cases(target):
        if case.op in {*PEERS_HAVE, "add_layer_norm"} - {"swiglu", "linear_swiglu"} and not case.backward:
            launches.clear()
            assert_agrees(case, LIGER)
            assert launches
    with pytest.raises(Unavailable, match="no such op"):
        LIGER.op("varlen_attention")


@pytest.mark.rig("ascend")
def test_verls_own_code_is_the_baseline_on_an_npu(target):
    from rigs.ascend_device import calls

    before = calls.copy()
    for case in op_cases(target):
        if case.op in PEERS_HAVE and "vision" not in case.shape:
            assert VERL in implementations_of(ops.SUITE, case)
            assert_agrees(case, VERL)
    assert {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul"} <= set(calls - before)


@pytest.mark.rig("ascend")
@pytest.mark.on_demand
def test_models_on_an_npu():
    """The weights leave the device after each turn, and must come back the same. verl's patch cannot be undone."""
    run_python(
        """
        import accel, torch
        from accel.benchmarks.implementations.ours import ACCEL
        from accel.benchmarks.implementations.stock import STOCK
        from accel.benchmarks.implementations.verl import VERL
        from rigs import ascend_device
        from accel._models import tiny_model
        from accel.benchmarks.suites import models
        from accel.benchmarks.runner import run
        from accel.benchmarks.runner import subject

        ascend_device.install()
        tiny = subject.Subject.of("tiny", tiny_model.describe() | {"attn_implementation": "eager"}, 16, torch.float32)
        cases = [models.StepCase(name, tiny, torch.device("npu:0"), None) for name in ("prefill", "fine-tuning step")]
        stock = [case.warm_up(STOCK).answers for case in cases]
        for implementation in (ACCEL, VERL):
            ascend_device.calls.clear()
            for case, expected in zip(cases, stock):
                assert run._largest_error(case.warm_up(implementation).answers, expected) < 1e-4
            assert ascend_device.calls["npu_swiglu"]
            accel.unpatch_all()
        """,
    )


@pytest.mark.on_demand
def test_a_profile(folder, capsys):
    arguments = f"bench --profile --device cpu --model {folder} --tokens 16 --baselines accel --out {folder}"
    assert main(arguments.split()) == 0
    out = capsys.readouterr().out
    assert len(re.findall(r"% +[\d.]+ ms +fused norm, SwiGLU and rotary", out)) == len(models.WORKLOADS)
    events = json.loads((folder / "16/prefill-accel.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "accel::norm_rotary_qk_forward" for event in events) == 2


def test_ascends_kernel_table_is_summed_by_kind(tmp_path):
    file = tmp_path / "kernel_details.csv"
    file.write_text("Name,Type,Duration(us)\na,MatMulV2,500.2\nb,MatMulV2,250\nRmsNorm,N/A,200\nc,ViewCopy,50\n")
    text = re.sub(r"  +", " ", profile.summary("", profile.ascend_times({file})))
    assert "75.0% 0.8 ms matmul\n 20.0% 0.2 ms fused norm, SwiGLU and rotary\n 5.0% 0.1 ms copies and casts" in text


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("fused norm", "norm_forward norm_backward norm_rotary_forward rotary swiglu_backward _triton_rope"),
        ("fused norm", "AddRmsNorm AddLayerNormGrad ApplyRotaryPosEmb SwiGluGrad accel_add_layer_normBackward"),
        ("matmul", "accel_linear accel_linearBackward"),
        ("attention", "accel_varlen_attention FlashAttentionVarLenScore"),
        ("other", "aten::native_layer_norm"),
    ],
)
def test_kernels_are_sorted_into_their_kinds(kind, names):
    assert re.search(rf"100.0% +[\d.]+ ms +{kind}", profile.summary("", collections.Counter(names.split())))


@pytest.mark.parametrize("name", ["8b", " Qwen3-VL-8B", "Qwen/Qwen3-VL-8B-Instruct"])
def test_spellings_of_a_released_model(name):
    assert subject.describe(name) is RELEASED["Qwen3-VL-8B"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model 9B", "the name of a released model. Choose from Qwen3-VL-2B"),
        ("--model .", "cannot read config.json"),
        ("--model llama.json", "is not the config of a qwen3_vl"),
        ("--model partial.json", "cannot be used: the config has no text_config"),
        ("--out llama.json", "llama.json exists"),
        ("--out run.txt", "must name a .json file"),
        ("--out llama.json/run.json", "cannot write"),
        ("--tokens 4,0", "'0' is not a whole number"),
        ("--baselines lyger", "'lyger' is not one of"),
        ("--time-limit nan", "not a positive number"),
        ("vllm --profile", "works only with the models suite"),
        ("--profile --baselines pytorch", "cannot trace pytorch"),
        ("opz", "'opz' is not one of ops"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama.json").write_text('{"model_type": "llama"}')
    (tmp_path / "partial.json").write_text('{"model_type": "qwen3_vl"}')
    try:
        status = main(["bench", *arguments.split()])
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama.json", "partial.json"]
