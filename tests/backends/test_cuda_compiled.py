"""The Triton kernels, compiled for real GPUs at the released models' shapes."""

import pytest
import torch
from packaging.version import Version

pytest.importorskip("triton")

import triton

from accel._registry._op import FLOATS, OPS, as_tuple
from accel.backends import cuda
from accel.backends.cuda import decode_attention, linear_choice
from helpers import on_demand, run_backward
from rigs.triton_compiler import compiling_for, inspect, lend_a_generator

each_arch = pytest.mark.parametrize("arch", [on_demand(80), 90, on_demand(100)])
each_dtype = pytest.mark.parametrize("dtype", [on_demand(t, unless=t == torch.bfloat16) for t in FLOATS], ids=str)
LEAST_SHARED_BYTES = 99 << 10  # for a program, from Ampere on
# ptxas keeps up to two words of a few kernels on the stack.
SPILLED_BY_NEW_TRITON = 8 if Version(triton.__version__) >= Version("3.9") else 0
MOST_SPILLED_BYTES = {80: 8, 90: SPILLED_BY_NEW_TRITON, 100: 8}


def launch(name, *args, frozen=False):
    """Forward and backward. If `frozen`, only the first gradient is needed."""
    op, kernel = OPS[name], next(kernel for kernel in cuda.kernels() if kernel.op == name)
    assert not kernel.refuses or kernel.refuses(*args) is None
    results = as_tuple(kernel.forward(*args))
    if kernel.backward:
        run_backward(kernel, op, args, results, frozen)


def norm_rotary(tokens, q_heads, k_heads, dtype, wide=None):
    """`wide` is the dtype of the weights and tables."""
    q, k = (torch.empty(*tokens, heads, 128, dtype=dtype) for heads in (q_heads, k_heads))
    weight, table = torch.empty(128, dtype=wide or dtype), torch.empty(*tokens, 128, dtype=wide or dtype)
    return q, k, weight, weight, table, table, 1e-6


def text_rotary(batch, tokens, q_heads, k_heads, dtype):
    q, k = (torch.empty(batch, tokens, heads, 128, dtype=dtype).transpose(1, 2) for heads in (q_heads, k_heads))
    table = torch.empty(batch, 1, tokens, 128, dtype=dtype)
    return q, k, table, table, False


def assert_lean(compiled, loads=frozenset({128}), stores=frozenset({128})):
    assert len(compiled) == 2, "one launch forward and one backward"
    for binary in map(inspect, compiled):
        assert binary.spilled_bytes <= MOST_SPILLED_BYTES[compiled[0].arch]
        assert binary.load_bits
        assert binary.load_bits <= loads
        assert binary.store_bits
        assert binary.store_bits <= stores


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [128, on_demand(2048), on_demand(2560), on_demand(4096), on_demand(5120)])
def test_rms_norm(arch, dtype, width):
    with compiling_for(arch) as compiled:
        launch("rms_norm", torch.empty(33, width, dtype=dtype), torch.empty(width, dtype=dtype), 1e-6)
    # A program's part of a weight gradient of 128 is one number for each thread.
    assert_lean(compiled, stores={128, 32} if width == 128 else {128})


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [2048, on_demand(2560), on_demand(4096), 5120])
def test_add_rms_norm(arch, dtype, width):
    x = torch.empty(33, width, dtype=dtype)
    with compiling_for(arch) as compiled:
        launch("add_rms_norm", x, x, x[0], 1e-6, True)
    assert_lean(compiled)


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [on_demand(1024), 1152, on_demand(8192)])
def test_add_layer_norm(arch, dtype, width):
    x = torch.empty(33, width, dtype=dtype)
    with compiling_for(arch) as compiled:
        launch("add_layer_norm", x, x, x[0], x[0], 1e-6)
    assert_lean(compiled)


@each_arch
@pytest.mark.parametrize("frozen", [False, on_demand(True)])
@pytest.mark.parametrize("name", [on_demand("rms_norm"), "add_rms_norm"])
def test_norms_at_their_widest_as_under_autocast(arch, name, frozen):
    x, wide = torch.empty(33, 8192, dtype=torch.bfloat16), torch.empty(33, 8192)
    args = (x, wide[0], 1e-6) if name == "rms_norm" else (x, wide, wide[0], 1e-6, True)
    with compiling_for(arch) as compiled:
        launch(name, *args, frozen=frozen)
    assert_lean(compiled)


@each_arch
@each_dtype
@pytest.mark.parametrize("wide", [None, on_demand(torch.float32)], ids=str)
def test_norm_rotary(arch, dtype, wide):
    with compiling_for(arch) as compiled:
        for heads in [(16, 8), (32, 8), (64, 8), (32, 4), (64, 4), (4, 2)]:  # the last are the first-use check's
            launch("norm_rotary_qk", *norm_rotary((2, 5), *heads, dtype, wide))
        _, _, *rest = norm_rotary((9,), 32, 8, dtype, wide)
        packed = torch.empty(9, 48, 128, dtype=dtype)  # as vLLM has them
        launch("norm_rotary_qk", packed[:, :32], packed[:, 32:40], *rest)
    assert_lean(compiled[:2], stores={128, 32})  # 32 for the weights' gradients
    assert compiled == compiled[:2] * 7, "the binary that was checked serves every model"


@each_arch
@each_dtype
def test_swiglu(arch, dtype):
    for width in (768, 1536, 6144, 9728, 12288, 25600):
        with compiling_for(arch) as compiled:
            launch("swiglu", *torch.empty(2, 33, width, dtype=dtype))
        if width == 768:
            assert_lean(compiled)
            first = compiled
        assert compiled == first, "one binary serves every width"


@each_arch
@each_dtype
def test_text_rotary(arch, dtype):
    with compiling_for(arch) as compiled:
        for heads in [(16, 8), (32, 8), (64, 8), (32, 4), (64, 4), (4, 2)]:  # the last are the first-use check's
            launch("rotary_qk", *text_rotary(2, 5, *heads, dtype))
    assert_lean(compiled[:2])
    assert compiled == compiled[:2] * 6, "the binary that was checked serves every model"


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [on_demand(64), 72])
def test_vision_rotary(arch, dtype, width):
    q, k, _ = torch.empty(7, 3, 16, width, dtype=dtype).unbind(1)
    with compiling_for(arch) as compiled:
        launch("rotary_qk", q, k, *torch.empty(2, 7, 1, width), True)
    # The second half of a head of 72 starts at byte 72, so 64 bits is all that its alignment allows.
    bits = {128, 64} if width == 72 and dtype != torch.float32 else {128}
    assert_lean(compiled, bits, bits)


@each_arch
@each_dtype
@pytest.mark.parametrize("entropy", [on_demand(False), True])
def test_cross_entropy(arch, dtype, entropy):
    with compiling_for(arch) as compiled:
        for rows in (3, 1, 16):
            logits, labels = torch.empty(rows, 151936, dtype=dtype), torch.zeros(rows, dtype=torch.int64)
            launch("cross_entropy", logits, labels, 0.7, entropy)
    forward, backward = map(inspect, compiled[:2])
    assert forward.spilled_bytes == backward.spilled_bytes == 0
    assert 128 in forward.load_bits & backward.load_bits  # the narrow ones are of a row's label and gradient
    assert backward.store_bits == {128}
    assert compiled == compiled[:2] * 3


def decode_step(rows, heads, kv_heads, head_dim, capacity, dtypes):
    q, k, v = (
        torch.empty(rows, n, head_dim, dtype=t) for n, t in zip((heads, kv_heads, kv_heads), dtypes, strict=True)
    )
    caches = (t.new_empty(rows, kv_heads, capacity, head_dim) for t in (k, v))
    mask, starts = torch.empty(rows, capacity, dtype=torch.bool), torch.empty(rows, dtype=torch.int64)
    decode_attention.KERNEL.forward(q, k, v, *caches, mask, starts, starts[:1], 0.1)


@each_arch
@pytest.mark.parametrize(
    "dtypes",
    [
        *(on_demand((t,) * 3, unless=t == torch.bfloat16, id=str(t)) for t in FLOATS),
        on_demand((torch.bfloat16, torch.float32, torch.bfloat16), id="wide keys"),
        on_demand((torch.bfloat16, torch.float32, torch.float32), id="wide caches"),
    ],
)
@pytest.mark.parametrize("head_dim", [on_demand(64), on_demand(80), 128, on_demand(256)])
def test_decode_attention(arch, dtypes, head_dim):
    with compiling_for(arch) as compiled:
        decode_step(3, 8, 2, head_dim, 192, dtypes)  # as in the first-use check
        for rows, heads, kv_heads, capacity in [(1, 32, 8, 1280), (1, 32, 8, 1536), (8, 64, 4, 320), (2, 71, 1, 70)]:
            decode_step(rows, heads, kv_heads, head_dim, capacity, dtypes)
        decode_step(32, 16, 8, head_dim, 256, dtypes)
    assert compiled == compiled[:2] * 5 + compiled[:1], "the binaries that were checked serve every step"
    split, join = map(inspect, compiled[:2])
    assert split.spilled_bytes <= MOST_SPILLED_BYTES[arch]
    assert join.spilled_bytes == 0
    assert split.prefetch_bits == {128}, "keys and values are loaded ahead, at full width"
    assert 128 in join.load_bits
    assert compiled[0].shared_bytes <= LEAST_SHARED_BYTES


@each_arch
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
@pytest.mark.parametrize("width", [on_demand(2560), 4096])
@pytest.mark.parametrize(
    ("tile", "rows"),
    [
        ("one_row", [1, 1]),
        ("narrow", [8, 1]),
        on_demand("narrow", [32, 17]),
        on_demand("wide", [16, 9]),
        ("wide", [32, 17]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("op", "sizes"),
    [("linear_qkv", [(256, 128, 128), (4096, 1024, 1024)]), ("linear_swiglu", [(128, 128), (9728, 9728)])],
    ids=["qkv", "swiglu"],
)
def test_few_row_projections(arch, dtype, width, tile, rows, op, sizes):
    kernel = next(kernel for kernel in linear_choice.KERNELS if kernel.name == f"{op}_{tile}")
    with compiling_for(arch) as compiled:
        for count, outputs in zip(rows, sizes, strict=True):  # the first-use check's, then a model's
            kernel.forward(*(torch.empty(n, width, dtype=dtype) for n in (count, *outputs)))
    assert compiled == compiled[:1] * 2, "one launch, of the binary that was checked"
    binary = inspect(compiled[0])
    assert binary.spilled_bytes <= MOST_SPILLED_BYTES[arch]
    assert (binary.load_bits, binary.prefetch_bits) == (({128}, set()) if tile == "one_row" else (set(), {128}))
    assert compiled[0].shared_bytes <= LEAST_SHARED_BYTES


@each_arch
def test_dropout_mask(arch, monkeypatch):
    generator = lend_a_generator(monkeypatch)
    draws = [(64, 0, 4), (1001, 1, 2**40), (4096, 2**64 - 1, 64)]
    with compiling_for(arch) as compiled:
        for rows, generator.seed, generator.offset in draws:
            launch("dropout_mask", torch.empty(rows, 4096, dtype=torch.bfloat16), 0.05, True)
    assert compiled == compiled[:1] * 3, "the binary that was checked serves every seed, offset and length"
    assert [each.call[3][1:3] for each in compiled] == [[(int, seed), (int, offset // 4)] for _, seed, offset in draws]
    binary = inspect(compiled[0])
    assert (binary.spilled_bytes, binary.load_bits, binary.store_bits) == (0, set(), {128})


@each_arch
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
@pytest.mark.parametrize("rank", [on_demand(8), 16, on_demand(32), on_demand(64), on_demand(128)])
def test_lora_down(arch, dtype, rank, monkeypatch):
    monkeypatch.setattr("accel.backends.cuda.launch.processors", lambda device: 132)
    with compiling_for(arch) as compiled:
        for rows, width in [(150, 4096), (4096, 4096), (4096, 12288)]:  # the first are the first-use check's
            x, a, grad_low = (torch.empty(shape, dtype=dtype) for shape in [(rows, width), (rank, width), (rows, rank)])
            mask = torch.empty(rows, width, dtype=torch.bool)
            launch("lora_down", x, a, mask)
            for accumulate in (False, True):
                launch("lora_down_grad", x, a, mask, grad_low, x, accumulate)
    assert compiled == compiled[:3] * 3, "the binaries that were checked serve every size"
    assert min(each.call[0][0] for each in compiled[3:]) >= 132, "no processor of an H100 is idle"
    assert max(each.shared_bytes for each in compiled) <= LEAST_SHARED_BYTES
    for binary in map(inspect, compiled[:3]):
        assert binary.spilled_bytes == 0
        assert 128 in binary.prefetch_bits
        assert binary.load_bits | binary.prefetch_bits <= {128, 64}  # 64 for the mask of eight values
        assert binary.store_bits == {128}


def test_batch_and_length_compile_nothing_new():
    with compiling_for(90) as compiled:
        for batch, tokens in [(1, 1), (1, 16), (2, 1), (3, 7), (16, 33)]:
            x = torch.empty(batch, tokens, 2048, dtype=torch.bfloat16)
            launch("add_rms_norm", x, x, x[0, 0], 1e-6, True)
            launch("swiglu", x, x)
            launch("rotary_qk", *text_rotary(batch, tokens, 16, 8, torch.bfloat16))
            launch("norm_rotary_qk", *norm_rotary((batch, tokens), 16, 8, torch.bfloat16))
    assert len(set(compiled)) == 8


@each_arch
@each_dtype
def test_experts(arch, dtype, monkeypatch):
    """With accel's own grouped products, as on GPUs for which PyTorch has none."""
    from accel.backends.cuda import experts, grouped

    monkeypatch.setattr(grouped, "_for_bf16", lambda device: grouped._OURS)
    monkeypatch.setattr("accel.backends.cuda.launch._kept_launcher", cuda.launch._kept_launcher.__wrapped__)
    shapes = [(5, 2048), (5, 8), (128, 1536, 2048), (128, 2048, 768)]
    args = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    with compiling_for(arch) as compiled:
        result = experts.KERNEL.forward(*args, torch.arange(40).view(5, 8))
        torch.autograd.grad(result, args, torch.empty_like(result))
    assert len(compiled) == 5 + 8
    for binary in map(inspect, set(compiled)):
        assert binary.spilled_bytes <= SPILLED_BY_NEW_TRITON
        assert 128 in binary.store_bits


@each_arch
@each_dtype
def test_the_norms_of_qwen3_5(arch, dtype):
    x, heads = torch.empty(33, 4096, dtype=dtype), torch.empty(2, 5, 16, 512, dtype=dtype)
    weight, table, narrow = x[0, :256], x[:10, :64].reshape(2, 5, 64), x.view(-1, 128)
    k = torch.empty(2, 5, 4, 256, dtype=dtype)
    for name, *args in [
        ("zero_centred_rms_norm", x, x[0]),
        ("add_zero_centred_rms_norm", x, x, x[0]),
        ("gated_rms_norm", narrow, narrow, narrow[0]),
        ("zero_centred_norm_rotary_qk", heads[..., :256], k, weight, weight, table, table),
    ]:
        with compiling_for(arch) as compiled:
            launch(name, *args, 1e-6)
        assert_lean(compiled, stores={128, 64, 32})  # the narrower for the weights' gradients
