import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import compare, maker
from accel._dispatch._route import has_kernel
from accel._registry._op import OPS, as_tuple
from accel.benchmarks.runner.counter import counting
from accel.ops._attention import is_served
from helpers import FUNCTIONS, assert_close, fallbacks, first_sample, kernel_calls, on_demand, run_python, served
from rigs.ascend_runtime import product
from shared_batches import batch_of, saving

pytestmark = pytest.mark.rig("ascend")
REFUSED = {("unsupported", "the npu kernel")}


@pytest.fixture
def make():
    return maker("npu", torch.float32)


@pytest.fixture
def vendor_calls():
    from rigs.ascend_device import calls

    return calls


def rotary(make, batch, tokens, heads, width, table_batch=1):
    angles = make(table_batch, 1, tokens, width)
    return make(batch, tokens, heads, width).transpose(1, 2), angles.cos(), angles.sin()


@pytest.mark.parametrize("name", accel.ops.__all__)
def test_the_vendors_operator_runs_once_each_way(name, make, vendor_calls):
    op, args = OPS[name], first_sample(OPS[name], make)
    compare(op, FUNCTIONS[name], args, backward=True)  # the first-use check calls it too
    vendor_calls.clear()
    compare(op, FUNCTIONS[name], args, backward=True)
    assert {key: n for key, n in vendor_calls.items() if "cast" not in key} == {
        f"npu_{name}": 1,
        f"npu_{name}_backward": 1,
    }


@pytest.mark.parametrize(
    ("sizes", "refused"),
    [
        ((999, 2, 2, 8), False),
        ((1000, 2, 2, 8), True),
        ((2, 2, 999, 8), False),
        ((2, 2, 1000, 8), True),
        ((2, 5000, 2, 8), False),
        ((40, 2, 32, 8), False),  # 1024 limits batch times heads only if the tables need gradients
        ((3, 4, 2, 8, 3), False),
        ((4, 4, 2, 8, 4), True),
        ((2, 2, 2, 894), False),
        ((2, 2, 2, 896), True),
    ],
)
def test_rotary_at_its_limits(make, sizes, refused):
    refused &= product() != "950"
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert calls == ({} if refused else {"rotary_mul": 1})
    assert fallbacks() == (REFUSED if refused else set())


def test_a_batch_with_one_head_of_k_is_not_taken_for_heads(make):
    angles = make(1, 7, 64)
    args = make(2, 7, 4, 64), make(2, 7, 1, 64), make(64), make(64), angles.cos(), angles.sin(), 1e-6
    with kernel_calls("npu") as calls:
        compare(OPS["norm_rotary_qk"], FUNCTIONS["norm_rotary_qk"], args, backward=True)
    assert calls == {"norm_rotary_qk": 1}


@pytest.mark.parametrize("vocab_size", [300, 9000, 32768])
def test_the_entropys_gradient_is_as_exact_as_stocks_in_fp32(make, vocab_size):
    op = OPS["cross_entropy"]
    with kernel_calls("npu") as calls:
        compare(op, FUNCTIONS[op.name], op.probe(make, vocab_size, True), backward=True)
    assert calls == {"cross_entropy": 1}


@pytest.mark.parametrize("trained", [False, True])
def test_a_trained_norm_counts_for_the_limit_on_rotarys_gradient(make, trained):
    angles, weight = make(4, 2, 72), make(72).requires_grad_(trained)
    args = make(4, 2, 4, 72), make(4, 2, 2, 72), weight, weight, angles.cos(), angles.sin(), 1e-6
    with kernel_calls("npu") as calls:
        assert_close(FUNCTIONS["norm_rotary_qk"](*args), OPS["norm_rotary_qk"].reference(*args))
    assert calls == ({"rms_norm": 2} if trained and product() != "950" else {"norm_rotary_qk": 1})


@pytest.mark.parametrize(
    ("sizes", "fused"),
    [((2, 7, 4, 128), True), ((2, 7, 4, 72), False), ((40, 3, 32, 128), False), ((2, 7, 4, 128, 2), False)],
)
def test_rotary_with_jit_compilation(make, sizes, fused, monkeypatch):
    fused &= product() == "A2"
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: False)
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert bool(calls) == fused
    assert fallbacks() == (set() if fused else REFUSED)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("add_rms_norm", {"npu_add_rms_norm": 1}, {"npu_rms_norm_backward": 1}),
        ("add_layer_norm", {"npu_add_layer_norm": 1}, {"npu_add_layer_norm_backward": 1}),
        ("linear_swiglu", {"npu_swiglu": 1}, {"npu_swiglu_backward": 1}),
        ("attention", {"npu_fusion_attention": 1}, {"npu_fusion_attention_grad": 1}),
        ("varlen_attention", {"npu_fusion_attention": 1}, {"npu_fusion_attention_grad": 1}),
        ("prefix_attention", {"npu_fusion_attention": 1}, {"npu_fusion_attention_grad": 1}),
        (
            "norm_rotary_qk",
            {"npu_rms_norm": 2, "npu_rotary_mul": 2},
            {"npu_rms_norm_backward": 2, "npu_rotary_mul_backward": 2},
        ),
    ],
)
def test_the_vendors_operators_in_the_fused_ops(name, forward, backward, make, vendor_calls):
    op = OPS[name]
    args = op.needing_gradients(first_sample(op, make))
    compare(op, FUNCTIONS[name], args, backward=True)
    vendor_calls.clear()  # of the first-use check's calls, and of SDPA's
    sum(t.sum() for t in as_tuple(FUNCTIONS[name](*args))).backward()
    assert {key: n for key, n in vendor_calls.items() if "cast" not in key} == forward | backward


@pytest.mark.parametrize(
    ("tokens", "table", "heads", "together"),
    [((2, 3), (2, 3), 74, True), ((2, 3), (2, 3), 75, False), ((2, 3), (1, 3), 4, False), ((1, 1), (1,), 4, False)],
)
def test_q_and_k_rotate_together_without_gradients(make, vendor_calls, tokens, table, heads, together):
    together |= (product(), heads) == ("950", 75)
    op, angles = OPS["norm_rotary_qk"], make(*table, 128)
    args = make(*tokens, heads, 128), make(*tokens, 2, 128), make(128), make(128), angles.cos(), angles.sin(), 1e-6
    for _ in range(2):
        vendor_calls.clear()
        compare(op, FUNCTIONS[op.name], args, backward=False)
    assert (vendor_calls["npu_apply_rotary_pos_emb"], vendor_calls["npu_rotary_mul"]) == (
        (1, 0) if together else (0, 2)
    )


@pytest.mark.parametrize("graph", ["captured", "compiled"])
@pytest.mark.parametrize("name", ["attention", "varlen_attention", "prefix_attention"])
def test_fused_attention_stays_out_of_graphs(make, monkeypatch, name, graph):
    op, run = OPS[name], FUNCTIONS[name]
    args = first_sample(op, make)
    run(*args)
    monkeypatch.setattr("torch_npu.npu_fusion_attention", lambda *_, **__: pytest.fail("it was called"))
    if graph == "compiled":
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    else:
        monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    compare(op, run, args, backward=False)


def test_causal_attention_is_one_launch_on_the_tensors_as_they_lie(make, monkeypatch):
    import torch_npu

    args, operator, seen = first_sample(OPS["attention"], make), torch_npu.npu_fusion_attention, []
    FUNCTIONS["attention"](*args)
    monkeypatch.setattr(torch_npu, "npu_fusion_attention", lambda *a, **k: seen.append((a, k)) or operator(*a, **k))
    with counting(torch.nn.Linear(1, 1, device="npu")) as totals:
        for _ in range(2):
            FUNCTIONS["attention"](*args).transpose(1, 2).contiguous()
    assert totals["launches"] == 2
    ((q, k, v, _, layout), first), (_, second) = seen
    assert (layout, q.is_contiguous(), k.is_contiguous(), v.is_contiguous()) == ("BSND", True, True, True)
    assert first["atten_mask"] is second["atten_mask"]


@pytest.mark.parametrize(
    ("heads", "width", "served"), [(256, 8, True), (257, 8, False), (1, 512, True), (1, 520, False)]
)
def test_attention_at_its_limits(make, heads, width, served):
    assert is_served(*make(3, 1, heads, 4, width), None, 0.1, True) == served
    assert fallbacks() == (set() if served else REFUSED)


DECODE = OPS["decode_attention"]


def decode_inputs(heads=4, kv_heads=2, head_dim=16, capacity=64, rows=2, caches=(torch.bfloat16, torch.bfloat16)):
    """The last place is the new token's, and the first is hidden."""
    make, mask = maker("npu", torch.float32), (torch.arange(capacity) == 0).repeat(rows, 1)
    new = (make(rows, kv_heads, head_dim).to(dtype) for dtype in caches)
    old = (make(rows, kv_heads, capacity, head_dim).to(dtype) for dtype in caches)
    lengths = mask, torch.ones(rows, dtype=torch.int64), torch.tensor([capacity - 1])
    return make(rows, heads, head_dim).bfloat16(), *new, *old, *(t.to("npu") for t in lengths), 0.2


def test_decode_attention_is_three_launches_on_the_caches_as_they_lie(vendor_calls):
    args = decode_inputs()
    FUNCTIONS[DECODE.name](*args)
    vendor_calls.clear()
    FUNCTIONS[DECODE.name](*args)
    assert vendor_calls == {"scatter_update_": 2, "npu_fused_infer_attention_score": 1}
    with counting(torch.nn.Linear(1, 1, device="npu")) as totals:
        FUNCTIONS[DECODE.name](*args)
    assert (totals["launches"], totals["host_syncs"]) == (3, 0)


@pytest.mark.parametrize(
    ("sizes", "refused"),
    [
        ({"heads": 256, "kv_heads": 4}, False),
        ({"heads": 260, "kv_heads": 5}, True),
        ({"heads": 65, "kv_heads": 1}, True),
        ({"head_dim": 512}, False),
        ({"head_dim": 528}, True),
        ({"head_dim": 72}, True),
        ({"heads": 1, "kv_heads": 1, "rows": 1, "capacity": 262144}, False),
        ({"heads": 1, "kv_heads": 1, "rows": 1, "capacity": 262145}, True),
        ({"heads": 1, "kv_heads": 1, "rows": 65536, "capacity": 2}, False),
        ({"heads": 1, "kv_heads": 1, "rows": 65537, "capacity": 2}, True),
        ({"caches": (torch.float32, torch.bfloat16)}, False),
        ({"caches": (torch.float32, torch.float32)}, False),
    ],
    ids=str,
)
def test_decode_attention_at_its_limits(sizes, refused):
    if refused:  # SDPA, which is the reference, has limits of its own
        assert not has_kernel(DECODE.name, decode_inputs(**sizes))
        assert fallbacks() == REFUSED
    else:
        with served(DECODE, "npu", "npu:0", times=1):
            compare(DECODE, FUNCTIONS[DECODE.name], decode_inputs(**sizes), backward=False)


def test_a_release_that_is_wrong_beyond_512_keys_is_switched_off(add_plugin, monkeypatch):
    """As in vllm-ascend's report of the operator with a paged cache."""
    from accel.backends.npu.decode_attention import KERNEL
    from rigs import ascend_operators

    def first_block_alone(q, k, v, atten_mask, **options):
        mask = atten_mask[..., :512].clone()
        mask[..., 0] &= ~mask.all(-1)  # the rig refuses a row with no key
        return right(q, k[:, :, :512].clone(), v[:, :, :512].clone(), atten_mask=mask, **options)

    right = ascend_operators.npu_fused_infer_attention_score
    monkeypatch.setattr(ascend_operators, "npu_fused_infer_attention_score", first_block_alone)
    add_plugin(accel.Backend("again", "npu", lambda: [KERNEL]))
    accel.patch_all(skip="npu")
    with kernel_calls("again") as calls:
        for capacity in (512, 576):
            compare(DECODE, FUNCTIONS[DECODE.name], decode_inputs(capacity=capacity), backward=False)
    assert calls == {DECODE.name: 1}
    assert ("failed", "the again kernel") in fallbacks(DECODE.name)
    (failure,) = (each for each in accel.status().fallbacks if each.cause == "failed")
    assert "error of the result" in failure.reason


# The NPU's kernel refuses to be compiled, or the op writes to an argument, or the NPU has no kernel for it.
COMPILED_AS_REFERENCE = [
    *["add_layer_norm", "attention", "varlen_attention", "prefix_attention", "lora_linear"],
    *["decode_attention", "shared_decode_attention", "linear_cross_entropy"],
    *["dropout_mask", "linear", "linear_qkv", "linear_gelu", "lora_down", "lora_down_grad", "routing_weights"],
    *["lora_add", "lora_add_swiglu", "lora_add_qkv", "digest", "conv_step", "delta_rule_step"],
]


def compiled(name):
    torch.compiler.reset()
    return torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager")


@pytest.fixture
def launches(make, vendor_calls):
    """Counts the vendor's operators in a forward and backward, since a composite kernel dissolves into a graph."""

    def count(name, run):
        args = first_sample(OPS[name], make)
        compare(OPS[name], run, args, backward=True)  # the first-use check launches too
        vendor_calls.clear()
        compare(OPS[name], run, args, backward=True)
        return dict(vendor_calls)

    return count


@pytest.mark.parametrize(
    "name",
    [on_demand(name, unless=name in ("swiglu", "cross_entropy")) for name in OPS if name not in COMPILED_AS_REFERENCE],
)
def test_each_op_compiles_both_ways(name, launches):
    with served(OPS[name], "npu", "npu"):
        eager = launches(name, FUNCTIONS[name])
    assert eager != launches(name, OPS[name].reference)
    assert launches(name, compiled(name)) == eager


@pytest.mark.parametrize("name", [on_demand(name, unless=name == "add_layer_norm") for name in COMPILED_AS_REFERENCE])
def test_the_other_ops_compile_as_their_reference(name, launches):
    assert launches(name, compiled(name)) == launches(name, OPS[name].reference)


@pytest.mark.parametrize("count", [1, 4])
def test_grouped_matmul_needs_no_cumsum(count, vendor_calls, monkeypatch):
    from rigs.ascend_device import HOST_KERNELS

    x, shares, gate_up, down, chosen = first_sample(OPS["experts"], maker("npu", torch.bfloat16))
    args = x, shares, gate_up[:count], down[:count], chosen % count
    compare(OPS["experts"], FUNCTIONS["experts"], args, backward=True)
    monkeypatch.setitem(HOST_KERNELS, torch.ops.aten.cumsum.default, lambda *_, **__: pytest.fail("on the AI CPU"))
    vendor_calls.clear()
    compare(OPS["experts"], FUNCTIONS["experts"], args, backward=True)
    assert vendor_calls["npu_grouped_matmul"] == 6


def test_nine_dimensions(make):
    x = make(2, *[1] * 7, 64)
    with kernel_calls("npu") as calls:
        compare(OPS["rms_norm"], accel.ops.rms_norm, (x, make(64), 1e-6), backward=True)
        compare(OPS["swiglu"], accel.ops.swiglu, (x, x), backward=True)
    assert calls == {"rms_norm": 1}
    assert fallbacks("swiglu") == REFUSED


def test_a_cpu_tensor_on_an_ascend_host_gets_the_cpu_kernel():
    with kernel_calls("cpu") as calls:
        compare(
            OPS["swiglu"],
            accel.ops.swiglu,
            first_sample(OPS["swiglu"], maker("cpu", torch.float32)),
            backward=True,
        )
    assert calls == {"swiglu": 1}


@pytest.mark.parametrize("autoload", [{}, on_demand({"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})])
def test_torch_npu_without_cann_is_reported_and_the_cpu_still_works(autoload):
    code = """
        import accel, torch
        accel.patch_all()
        assert accel.ops.swiglu(torch.full([2], 100.0), torch.ones(2)).tolist() == [100, 100]
        print(next(backend for backend in accel.status().backends if backend.name == "npu"))
    """
    out, _ = run_python(code, LD_LIBRARY_PATH="", **autoload)
    assert "unavailable" in out
    assert "torch_npu failed to import" in out
    assert "libhccl.so" in out


def test_transfer_to_npu_does_not_bring_in_a_gpus_choice_of_attention(monkeypatch):
    """It makes `is_cuda` true on an NPU."""
    model, prompt = family_models.build("qwen3_vl", "sdpa").to("npu"), list(range(1, 20))
    positions = torch.cat([torch.arange(20), torch.arange(2)])[None].npu()
    batches = [
        {"input_ids": torch.arange(1, 23)[None].npu(), "position_ids": positions.expand(4, 1, -1), "use_cache": False},
        batch_of([[*prompt, 30, 31], [*prompt, 40, 41]], device="npu"),
    ]
    stock = [model(**batch).logits for batch in batches]
    accel.patch_all(only=["packed_attention"], compact=True, strict=True)
    asked, choose = set(), torch._fused_sdp_choice

    def noting_the_device(q, *args, **options):
        asked.add(q.device.type)
        return choose(q, *args, **options)

    monkeypatch.setattr(torch.Tensor, "is_cuda", torch.Tensor.is_npu)
    monkeypatch.setattr(torch, "_fused_sdp_choice", noting_the_device)
    with saving() as saved:
        assert_close([model(**batch).logits for batch in batches], stock, 1e-4)
    assert saved.shared_tokens == len(prompt)
    assert "npu" not in asked
