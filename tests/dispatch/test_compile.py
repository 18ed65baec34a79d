import contextlib

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import accel
from accel._dispatch._accuracy import compare, maker
from accel._models import tiny_model
from accel._registry._op import OPS, as_tuple
from helpers import (
    FUNCTIONS,
    assert_close,
    each_op,
    fallbacks,
    first_sample,
    kernel_calls,
    kernels_for,
    on_demand,
    require_kernels,
    run_python,
    served,
    with_own_buffers,
)

TEXT_CALLS = {"rms_norm": 3, "add_rms_norm": 2, "swiglu": 2, "norm_rotary_qk": 2}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def recording(operators):
    """A compiler backend that notes the operators left after decomposition, and runs them as they are."""

    def record(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=record)


def fused(operators):
    return {name.split(".")[1] for name in operators if name.startswith(("accel.", "npu.")) and "cast" not in name}


def text_step(model, device, tokens=9):
    ids = torch.arange(2 * tokens, device=device).view(2, tokens)
    model.zero_grad()
    hidden = model(input_ids=ids, use_cache=False).last_hidden_state
    hidden.pow(3).mean().backward()
    return [hidden, *(parameter.grad for parameter in model.parameters())]


# A second length makes the shapes dynamic, which is slow to trace.
@pytest.mark.parametrize("lengths", [(9,), on_demand((9, 5, 7))], ids=str)
def test_the_text_model_compiles_whole(target, lengths):
    model = tiny_model.build().model.language_model.to(target.device)
    stock = [text_step(model, target.device, tokens) for tokens in lengths]
    accel.patch_all(strict=True)
    operators = []
    compiled = torch.compile(model, fullgraph=True, backend=recording(operators))
    assert_close([text_step(compiled, target.device, tokens) for tokens in lengths], stock, 1e-4)
    if target.backend == "npu":
        both_ways = {f"npu_{op}{end}" for op in accel.ops.__all__ for end in ("", "_backward")}
        assert fused(operators) == {"npu_add_rms_norm", *both_ways}
    else:
        assert fused(operators) == {f"{op}_{end}" for op in TEXT_CALLS for end in ("forward", "backward")}


@pytest.mark.on_demand
def test_the_text_model_under_inductor():
    model = tiny_model.build().model.language_model
    stock = text_step(model, "cpu")
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(text_step(torch.compile(model, fullgraph=True), "cpu"), stock, 1e-4)
    assert calls == TEXT_CALLS


@each_op
def test_compiled_ops_keep_the_strides_that_they_promise(op):
    if op.writes or op.name == "experts" or all(kernel.composite for kernel in kernels_for(op, "cpu")):
        pytest.skip("the compiler sees no operator of accel's")
    for args in op.samples(maker("cpu", torch.bfloat16)).values():
        results = as_tuple(FUNCTIONS[op.name](*args))
        values = dict(zip((*op.parameters, *op.outputs), (*args, *results), strict=True))
        # Two addends have one gradient, which the operator returns once.
        wanted = [name for name in op.differentiable if name not in op.sum_of[1:] and values[name] is not None]
        saved = [value if name in op.least_saved else None for name, value in values.items()]
        backward = "cpu", 0, [name in wanted for name in op.parameters], list(results), *saved
        has_backward = bool(kernels_for(op, "cpu", backward=True))
        for name, arguments in [("forward", args), *[("backward", backward)] * has_backward]:
            operator = getattr(torch.ops.accel, f"{op.name}_{name}").default
            torch.library.opcheck(operator, arguments, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        on_demand(
            op,
            backend,
            unless=(backend == "aot_eager" and "zero_centred" not in name) or name == "swiglu",
            id=f"{name}, {backend}",
        )
        for name, op in OPS.items()
        for backend in ("eager", "aot_eager")
        # The patches of the experts and of LoRA leave the compiler to stock.
        if name not in ("experts", "lora_linear") and not (op.writes or op.random)
    ],
)
def test_each_op_with_dynamic_shapes(op, backend):
    require_kernels(op, "cpu")
    compiled = torch.compile(FUNCTIONS[op.name], fullgraph=True, dynamic=True, backend=backend)
    args = first_sample(op, maker("cpu", torch.bfloat16))
    # A composite kernel dissolves into the graph, where no call is counted.
    dissolves = backend != "eager" and any(kernel.composite for kernel in kernels_for(op, "cpu"))
    with contextlib.nullcontext() if dissolves else served(op, "cpu", times=2):
        compare(op, compiled, args, backward=True)
        with torch.inference_mode():
            compare(op, compiled, args, backward=False)
    assert not dissolves or f":{op.name}=cpu;" in torch.compiler.config.cache_key_tag


@pytest.mark.parametrize("backend", ["eager", "aot_eager", on_demand("inductor")])
def test_an_op_that_writes_is_compiled_as_its_reference(add_plugin, backend):
    op = OPS["decode_attention"]
    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel(op.name, op.reference)]))
    compiled = torch.compile(FUNCTIONS[op.name], fullgraph=True, dynamic=True, backend=backend)
    samples = op.samples(maker("cpu", torch.float32))
    with kernel_calls("new") as calls:
        for name in ("left-padded rows", "the last place"):
            ours, stock = (with_own_buffers(op, run)(*samples[name]) for run in (compiled, op.reference))
            assert_close(ours[0], stock[0])
            assert_close(ours[1:], stock[1:], 0)
    assert not calls


def test_a_random_op_is_compiled_as_its_reference(add_plugin):
    """Or the compiler could take two draws for one."""
    op, operators = OPS["dropout_mask"], []
    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel(op.name, op.reference)]))
    compiled = torch.compile(FUNCTIONS[op.name], fullgraph=True, backend=recording(operators))
    compare(op, compiled, first_sample(op, maker("cpu", torch.float32)), backward=False)
    assert operators
    assert not fused(operators)


def test_lora_is_compiled_as_its_reference():
    op = OPS["lora_linear"]
    compiled = torch.compile(FUNCTIONS[op.name], fullgraph=True, backend="aot_eager")
    compare(op, compiled, op.samples(maker("cpu", torch.float32))["with dropout"], backward=True)
    assert ":lora_linear=none;" in torch.compiler.config.cache_key_tag


def test_a_compiled_model_follows_patching_and_options():
    mlp, x = tiny_model.build().model.language_model.layers[0].mlp, torch.randn(3, 128)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    steps = [
        accel.unpatch_all,
        accel.patch_all,
        lambda: accel.patch_all(skip="cpu"),
        accel.patch_all,
        accel.unpatch_all,
    ]
    counts = []
    for step in steps:
        step()
        with kernel_calls("cpu") as calls:
            compiled(x)
        counts.append(calls["swiglu"])
    assert counts == [0, 1, 0, 1, 0]


@pytest.mark.on_demand
def test_the_disk_cache_follows_options_within_a_run():
    compiled, counts = torch.compile(accel.ops.swiglu), []
    for skip in ("cpu", (), "cpu"):
        accel.patch_all(skip=skip)
        with kernel_calls("cpu") as calls:
            compiled(torch.ones(24), torch.ones(24))
        counts.append(calls["swiglu"])
    assert counts == [0, 1, 0]


@pytest.mark.filterwarnings("ignore")
def test_backward_inside_a_compiled_function():
    op, backward = OPS["rms_norm"], torch.compile(lambda loss: loss.backward(), backend="eager")
    ours, stock = (op.needing_gradients(first_sample(op, maker("cpu", torch.float32))) for _ in range(2))
    backward(accel.ops.rms_norm(*ours).pow(3).sum())
    op.reference(*stock).pow(3).sum().backward()
    assert_close([t.grad for t in ours[:2]], [t.grad for t in stock[:2]])
    assert not fallbacks()


def test_a_size_that_depends_on_data():
    x, weight, eps = OPS["rms_norm"].samples(maker("cpu", torch.float32))["odd width"]
    torch._dynamo.decorators.mark_unbacked(x, 0)
    compiled = torch.compile(accel.ops.rms_norm, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, weight, eps), OPS["rms_norm"].reference(x, weight, eps))
    assert fallbacks() == {("compiling", "a size")}


def test_a_wrong_kernel_is_caught_at_trace_time(add_plugin):
    add_plugin(accel.Backend("wrong", "cpu", lambda: [accel.Kernel("swiglu", torch.mul, composite=True)]))
    compiled = torch.compile(accel.ops.swiglu, fullgraph=True, backend="aot_eager")
    compare(OPS["swiglu"], compiled, first_sample(OPS["swiglu"], maker("cpu", torch.float32)), backward=True)
    assert [kernel.state for kernel in accel.status().kernels if kernel.backend == "wrong"] == ["off"]


@pytest.mark.on_demand
def test_a_warm_disk_cache_does_not_replay_another_runs_choice(tmp_path):
    code = """
        import accel, torch
        x = torch.linspace(-4, 4, 64)
        assert torch.allclose(torch.compile(accel.ops.swiglu)(x, x), torch.nn.functional.silu(x) * x, atol=1e-6)
        print(sum(kernel.calls for kernel in accel.status().kernels))
    """
    runs = [run_python(code, ACCEL_SKIP=skip, TORCHINDUCTOR_CACHE_DIR=tmp_path)[0] for skip in ("", "cpu")]
    assert runs == ["1\n", "0\n"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_accel(strict):
    mlp, x = tiny_model.build().model.language_model.layers[0].mlp, torch.randn(3, 128)
    stock = mlp(x)
    accel.patch_all(strict=True)
    program = torch.export.export(mlp, (x,), strict=strict)
    assert not fused(str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), stock)


def test_the_compilers_cache_tells_one_accel_from_another(tmp_path, monkeypatch):
    from accel._dispatch import _compile

    def tag_with(source):
        (tmp_path / "kernel.py").write_text(source)
        _compile.source_digest.cache_clear()
        _compile.forget_graphs()
        torch.compile(accel.ops.swiglu, backend="aot_eager")(torch.ones(4, 8), torch.ones(4, 8))
        _compile.source_digest.cache_clear()
        return torch.compiler.config.cache_key_tag

    monkeypatch.setattr(_compile, "__file__", str(tmp_path / "_dispatch/_compile.py"))
    assert tag_with("old") == tag_with("old") != tag_with("new")
