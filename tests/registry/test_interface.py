"""What `accel.plugin` promises to the author of a kernel or an op."""

import ast
import dataclasses
import inspect
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import Tensor

import accel
from accel import plugin
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import OPS
from accel.ops import layouts
from helpers import FUNCTIONS, assert_close, first_sample, kernel_calls


def documented():
    """Each public function, class and method."""
    for module in (plugin, layouts):
        for name in set(module.__all__) - {"hookimpl", "Gradients", "LORA_KERNEL"}:
            value = getattr(module, name)
            yield name, value
            if module is layouts and isinstance(value, type):
                methods = [each for each in vars(value) if inspect.isroutine(getattr(value, each)) and each[0] != "_"]
                yield from ((f"{name}.{method}", getattr(value, method)) for method in methods)


def test_every_parameter_is_documented():
    missing = []
    for name, value in documented():
        assert value.__doc__, name
        is_data = name in ("Needs", "NoGain", "ForNow", "Unavailable", "Rows", "Routing") or name.endswith("Layout")
        is_data |= isinstance(value, accel.Kernel)
        parameters = [] if is_data else set(inspect.signature(value).parameters) - {"self"}
        missing += [
            f"{name}: {p}" for p in parameters if f"{p}:" not in value.__doc__ and f"`{p}`" not in value.__doc__
        ]
    assert missing == []


def test_the_backends_need_only_the_public_interface():
    allowed = {"accel.plugin": plugin.__all__, "accel.ops.layouts": layouts.__all__}
    for file in Path(accel.backends.__file__).parent.glob("*/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            module = getattr(node, "module", None) if isinstance(node, ast.ImportFrom) else None
            if module and module.startswith("accel") and not module.startswith(f"accel.backends.{file.parent.name}"):
                assert {alias.name for alias in node.names} <= set(allowed.get(module, ())), file


def offer(add_plugin, op, forward, backward):
    add_plugin(plugin.Backend("mine", "cpu", lambda: [plugin.Kernel(op, forward, backward)]))


def add_rms_norm_saving(*names):
    """A kernel that takes its gradients from the reference, at whatever it has saved."""
    op = OPS["add_rms_norm"]

    @plugin.saves(*names, "eps")
    def forward(*args):
        return op.reference(*args)

    def backward(grad_out, grad_total, *saved, needs):
        saved = dict(zip([*names, "eps"], saved, strict=True))
        total = saved["total"] if "total" in saved else saved["x"] + saved["residual"]
        total, weight = total.detach().requires_grad_(), saved["weight"].detach().requires_grad_()
        with torch.enable_grad():
            out = OPS["rms_norm"].reference(total, weight, saved["eps"])
        grad_x, grad_weight = torch.autograd.grad(out, (total, weight), grad_out)
        return grad_x + grad_total, grad_x + grad_total, grad_weight, None, None

    return forward, backward


@pytest.mark.parametrize("names", ["x residual weight", "weight total", "out x total weight"])
@pytest.mark.parametrize("how", ["eager", "compiled", "create_graph"])
def test_a_kernel_gets_what_it_says_that_it_saves(add_plugin, names, how):
    op = OPS["add_rms_norm"]
    offer(add_plugin, op.name, *add_rms_norm_saving(*names.split()))
    args = op.needing_gradients(first_sample(op, maker("cpu", torch.float32)))

    def gradients(run):
        loss = sum(t.pow(3).sum() for t in run(*args))
        first = torch.autograd.grad(loss, op.leaves(args), create_graph=how == "create_graph")
        return torch.autograd.grad(sum(t.square().sum() for t in first), op.leaves(args)) if first[0].grad_fn else first

    run = FUNCTIONS[op.name]
    if how == "compiled":
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    with kernel_calls("mine") as calls:
        assert_close(gradients(run), gradients(op.reference), 1e-4)
    assert calls == {op.name: 1}


@pytest.mark.parametrize("names", ["x residual weight", "weight total", "x total weight"])
def test_a_compiled_fp32_residual_keeps_its_gradients_precision(add_plugin, names):
    op = OPS["add_rms_norm"]
    offer(add_plugin, op.name, *add_rms_norm_saving(*names.split()))
    x, residual, weight, *numbers = first_sample(op, maker("cpu", torch.float32))
    args = op.needing_gradients((x.bfloat16(), residual, weight, *numbers))

    def gradient(run):
        return torch.autograd.grad(sum(t.pow(3).sum() for t in run(*args)), args[:2])[1]

    torch.compiler.reset()
    with kernel_calls("mine") as calls:
        compiled = gradient(torch.compile(FUNCTIONS[op.name], backend="aot_eager", fullgraph=True))
    assert_close(compiled, gradient(op.reference), 1e-5)
    assert calls == {op.name: 1}


@pytest.mark.parametrize(
    ("names", "reason"), [("total", "must save 'weight'"), ("x weight", "must save 'total'"), ("rstd", "saves 'rstd'")]
)
def test_saving_too_little_or_something_unknown_is_named(add_plugin, names, reason):
    offer(add_plugin, "add_rms_norm", *add_rms_norm_saving(*names.split()))
    assert reason in accel.status().backends[0].reason


def test_a_kernel_with_a_backward_is_not_loaded_without_saves(add_plugin):
    def unmarked_forward(gate, up):
        return torch.nn.functional.silu(gate) * up

    offer(add_plugin, "swiglu", unmarked_forward, lambda grad_out, gate, up, *, needs: (grad_out, grad_out))
    with kernel_calls("cpu") as calls:
        accel.ops.swiglu(torch.ones(4, 8), torch.ones(4, 8))
    assert calls == {"swiglu": 1}
    reason = accel.status().backends[0].reason
    assert unmarked_forward.__name__ in reason
    assert "saves('gate', 'up')" in reason  # what to add


def test_a_backward_that_returns_too_few_gradients_is_named(add_plugin):
    def short_backward(grad_out, gate, up, *, needs):
        return (grad_out,)

    offer(add_plugin, "swiglu", plugin.saves("gate", "up")(lambda gate, up: gate * up), short_backward)
    accel.ops.swiglu(torch.ones(4, 8, requires_grad=True), torch.ones(4, 8))
    (kernel,) = (k for k in accel.status().kernels if k.backend == "mine")
    assert "short_backward must return one gradient for each of gate, up" in kernel.reason


def test_a_plan_is_made_once_for_each_layout_and_gets_dense_tensors(add_plugin):
    plans = []

    def plan(gate):
        plans.append((gate.shape[0], gate.stride()))
        return len(plans)

    @plugin.planned(plan, gate=layouts.Rows.are_even)
    def forward(plan, gate, up):
        assert up.is_contiguous()
        return OPS["swiglu"].reference(gate, up)

    offer(add_plugin, "swiglu", forward, None)
    x = maker("cpu", torch.float32)(5, 16)
    for gate, up in [(x[:, :8], x[:, 8:]), (x[:, :8], x[:, 8:]), (x[:, ::2], x[:, 8:])]:
        compare(OPS["swiglu"], accel.ops.swiglu, (gate, up), backward=False)
    assert [strides for rows, strides in plans if rows == 5] == [(16, 1), (8, 1)]


def test_a_kernels_name_shows_in_status_a_profile_and_a_traceback(monkeypatch):
    x, weight = torch.randn(4, 64, requires_grad=True), torch.ones(64)
    accel.ops.rms_norm(x, weight, 1e-6)
    assert {k.name for k in accel.status().kernels if (k.op, k.backend) == ("rms_norm", "cpu")} == {"rms_norm_forward"}
    assert "rms_norm_forward" in accel.status().details()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accel.ops.rms_norm(x, weight, 1e-6).sum().backward()
    assert {"accel::rms_norm_forward", "accel::rms_norm_backward"} <= {event.name for event in profile.events()}
    monkeypatch.setattr("accel.backends.cpu.launch.get_num_threads", None)
    with pytest.raises(TypeError) as raised:
        accel.ops.rms_norm(x, weight, 1e-6)
    assert "rms_norm_forward" in [frame.name for frame in traceback.extract_tb(raised.tb)]


def test_a_training_call_passes_through_seven_files(target):
    from accel.ops._norm import add_rms_norm

    def train():
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(add_rms_norm(*args), args[:2])

    if target.backend == "npu":
        pytest.skip("its kernel is composite")
    args = OPS["add_rms_norm"].needing_gradients(first_sample(OPS["add_rms_norm"], maker(target.device, torch.float32)))
    train()
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        train()
    finally:
        sys.setprofile(None)
    assert {module for module in modules if module.startswith("accel.")} == {
        "accel.ops._norm",
        "accel.ops._norm.kernels",
        *(f"accel._dispatch.{name}" for name in ("_route", "_conditions", "_autograd")),
        *(f"accel.backends.{target.backend}.{name}" for name in ("norm", "launch")),
    }


def unannotated(x, scale):
    return x * scale


def number_first(scale: float, x: Tensor):
    return x * scale


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference": unannotated}, "annotate the reference's parameter 'x'"),
        ({"reference": number_first}, "must take a Tensor first"),
        ({"differentiable": ("weight",)}, "'weight' is not one of its tensors, gate, up"),
        ({"outputs": ("up",)}, "'up' names both"),
        ({"name": "swiglu"}, "'swiglu' is taken"),
        ({"built_from": ("gelu",)}, "there is no op 'gelu'"),
    ],
)
def test_a_faulty_op_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plugin.register_op(dataclasses.replace(OPS["swiglu"], **{"name": "mine"} | change))
    assert "mine" not in OPS


def doubled(x):
    y = x + x
    return y + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fused": "Y = twise(X)"}, "twise is not in the helpers"),
        ({"fused": "Z = twice(X)"}, "Z is not in the helpers, in the pattern or in doubled"),
        ({"guard": "X >"}, "invalid syntax"),
        ({"pattern": "Y = X * X"}, r"0 matches instead of one .* start with `Y = X \* X`"),
    ],
)
def test_a_faulty_splice_is_refused_before_it_runs(change, message):
    sound = {"pattern": "Y = X + X", "fused": "Y = twice(X)", "helpers": {"twice": lambda x: 2 * x}}
    plugin.splice(sys.modules[__name__], "doubled", **sound)()
    with pytest.raises((NameError, SyntaxError, plugin.Unavailable), match=message):
        plugin.splice(sys.modules[__name__], "doubled", **sound | change)
    assert doubled(3) == 7
