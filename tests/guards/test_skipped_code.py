"""A fusion skips only code that is stock at the time of the call."""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections import Counter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace

import family_models
import pytest
import torch
import wrapt
from family_models import BY_TYPE
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.models.qwen3_vl import modeling_qwen3_vl as upstream

import accel
from accel._guards import _code
from accel._registry._discovery import registry
from accel.backends.cpu import build
from accel.batching import pack
from helpers import assert_close, causes, fallbacks, kernel_calls, on_demand

# Where a model's own computation is written. Further off are logging and checks of versions.
CALLERS = ("transformers.models.", "transformers.activations", "transformers.loss.", "transformers.masking_utils")
CALLERS += ("transformers.integrations.sdpa_attention", "transformers.integrations.moe", "torch.nn.functional")
CALLERS += tuple(f"torch.nn.modules.{name}" for name in ("linear", "activation", "normalization", "conv"))
MOVES = {"to", "cpu", "tolist"}


def is_the_models(frame):
    """Not accel's, nor a function of PyTorch's that accel calls."""
    return home(frame).startswith(CALLERS) and not (
        home(frame) == functional.__name__ and "accel" in home(frame.f_back)
    )


def home(frame):
    return frame.f_globals.get("__name__", "")


def calls_for_the_model(caller, module, name):
    """Directly, by way of `Module.__call__`, or by way of a patch that has rerouted the call."""
    if module.startswith("transformers.") and home(caller).startswith("accel.patches."):
        return True
    return is_the_models(caller) or (name == "forward" and home(caller) == nn.Module.__module__)


def calls_in(work):
    """How often the model's code calls each function: by where it is defined, and its name."""
    calls = Counter()

    def note(frame, event, builtin):
        if event == "call" and calls_for_the_model(frame.f_back, home(frame), frame.f_code.co_name):
            calls[(home(frame), frame.f_code.co_firstlineno), frame.f_code.co_name] += 1
        elif event == "c_call" and is_the_models(frame):
            calls[Tensor if isinstance(builtin.__self__, Tensor) else None, builtin.__name__] += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def places_of(origin, name):
    """Every module and class through which the model's code could reach the function."""
    if name.startswith("__") or name in MOVES:
        return []
    if origin is Tensor:
        return [Tensor]
    modules = [module for key, module in sys.modules.items() if key.startswith(CALLERS) and type(module) is ModuleType]
    classes = [kind for module in modules for kind in vars(module).values() if isinstance(kind, type)]
    kind = FunctionType if origin else BuiltinFunctionType
    owners = [owner for owner in {torch, torch._C._nn, *modules, *classes} if type(vars(owner).get(name)) is kind]
    return [owner for owner in owners if not origin or origin_of(vars(owner)[name]) == origin]


def origin_of(function):
    return function.__globals__["__name__"], function.__code__.co_firstlineno


def run_with_spy(work, owners, name):
    """The result and the calls, with the function replaced. Unless it is a tensor's method, its result is changed."""
    calls = []

    def spy_on(function):
        @functools.wraps(function)
        def spy(*args, **options):
            result = function(*args, **options)
            if not calls_for_the_model(sys._getframe(1), getattr(function, "__module__", None) or "", name):
                return result
            calls.append(name)
            is_scaled = owners != [Tensor] and type(result) is Tensor and result.is_floating_point()
            return result * 1.01 if is_scaled else result

        return spy

    with pytest.MonkeyPatch.context() as patch:
        for owner in owners:
            patch.setattr(owner, name, spy_on(getattr(owner, name)))
        return work(), len(calls)


def workload(model_type, kind):
    model, batch = family_models.build(model_type).train(), family_models.batch(model_type)
    if kind == "packed":
        batch = pack([{"input_ids": torch.arange(5, 5 + n)} for n in (7, 4)], model.config)
    batch = {"labels": batch["input_ids"], "use_cache": False} | dict(batch)
    if kind == "bf16":
        model.bfloat16()
    return torch.no_grad()(lambda: model(**batch).loss)


@pytest.mark.parametrize(
    ("model_type", "kind", "fused_loss"),
    [
        ("qwen3_vl", "media", False),
        ("qwen3_vl_moe", "packed", True),
        on_demand("qwen3_vl", "bf16", True),
        *(on_demand(model_type, "media", True) for model_type in BY_TYPE),
    ],
)
def test_each_function_that_a_fusion_skips_runs_once_it_is_replaced(model_type, kind, fused_loss):
    """Which they are is found by watching both runs, so a new fusion is covered without a word here."""
    work, patch_all = workload(model_type, kind), functools.partial(accel.patch_all, fused_loss=fused_loss, strict=True)
    work()
    by_stock = calls_in(work)
    patch_all()
    work()  # the first-use checks
    skipped = {call: owners for call in by_stock - calls_in(work) if (owners := places_of(*call))}
    assert {"rsqrt", "silu", "rotate_half", "cross_entropy", "forward"} <= {name for _, name in skipped}

    patched = {call: run_with_spy(work, owners, call[1]) for call, owners in skipped.items()}
    accel.unpatch_all()
    stock = {call: run_with_spy(work, owners, call[1]) for call, owners in skipped.items()}
    assert [call for call in skipped if patched[call][1] < stock[call][1]] == []
    tolerance = 1e-2 if kind == "bf16" else 1e-5
    assert_close(*({call: loss for call, (loss, _) in run.items()} for run in (patched, stock)), tolerance)


@pytest.fixture
def mlp():
    return family_models.build("qwen3_vl").model.language_model.layers[0].mlp


def doubled_silu(x, inplace=False):
    return 2 * x * x.sigmoid()


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (doubled_silu if function is functional.silu else function)(*args, **kwargs or {})


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    "replace",
    [
        lambda patch: patch.setattr(functional, "silu", functools.wraps(functional.silu)(doubled_silu)),
        lambda patch: patch.setattr(functional, "silu", functional.relu),
        lambda patch: patch.setattr(functional, "silu", functools.partial(doubled_silu)),
        lambda patch: patch.setattr(functional, "silu", wrapt.FunctionWrapper(functional.silu, doubling_wrapper)),
        lambda patch: patch.setattr(functional.silu, "__code__", doubled_silu.__code__),
        lambda patch: patch.setattr(nn.Module, "__call__", lambda self, x: 2 * self.forward(x)),
        lambda patch: patch.setattr(nn.Module, "_call_impl", lambda self, x: 2 * self.forward(x)),
    ],
    ids=["wraps", "another of PyTorch's", "partial", "proxy", "code", "every module's call", "_call_impl"],
)
def test_ways_of_replacing_a_function(mlp, replace, patched_first):
    x = torch.randn(3, 128)
    if patched_first:
        accel.patch_all(strict=True)
    with pytest.MonkeyPatch.context() as patch:
        replace(patch)
        expected = mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))
        accel.patch_all()
        assert torch.equal(mlp.forward(x), expected)
    assert fallbacks()
    with kernel_calls("cpu") as calls:
        mlp(x)
    assert calls == {"swiglu": 1}, "the fusion is back once the function is"


@pytest.mark.parametrize(
    ("namespace", "name"), [(torch.linalg, "vector_norm"), (torch.nested, "to_padded_tensor"), (torch.special, "expit")]
)
def test_a_builtin_that_is_named_after_its_namespace_is_stock(monkeypatch, namespace, name):
    skipped = _code.SkippedCode("torch", (namespace, name))
    assert skipped.why_not_stock() is None
    monkeypatch.setattr(namespace, name, torch.special.erf)
    assert skipped.why_not_stock()[:2] == ("replaced", name)


@pytest.mark.parametrize(("name", "other"), [("exp", "expm1"), ("log", "log2"), ("sinh", "sin")])
def test_a_function_whose_name_begins_alike_is_not_stock(monkeypatch, name, other):
    skipped = _code.SkippedCode("torch", (torch, name))
    monkeypatch.setattr(torch, name, getattr(torch, other))
    assert skipped.why_not_stock()[:2] == ("replaced", name)
    monkeypatch.undo()
    assert skipped.why_not_stock() is None


def doubling_wrapper(wrapped, instance, args, options):
    return 2 * wrapped(*args, **options)


def test_a_function_mode_sees_stocks_calls(mlp):
    x = torch.randn(3, 128)
    with DoublingMode():
        stock = mlp(x)
    accel.patch_all(strict=True)
    with DoublingMode():
        assert torch.equal(mlp(x), stock)
    assert fallbacks("text_mlp") == {("unsupported", "the TorchFunctionMode DoublingMode")}
    with kernel_calls("cpu") as calls, torch.device("cpu"):
        mlp(x)
    assert calls == {"swiglu": 1}


@pytest.mark.parametrize("how", ["function", "method", "mode"])
def test_a_compiled_model_notices_a_replacement(mlp, monkeypatch, how):
    x = torch.randn(3, 128)
    accel.patch_all(strict=True)
    compiled = torch.compile(mlp, backend="eager", fullgraph=True)
    with kernel_calls("cpu") as calls:
        before = compiled(x)
    assert calls == {"swiglu": 1}
    if how == "function":
        monkeypatch.setattr(functional, "silu", doubled_silu)
    elif how == "method":
        monkeypatch.setattr(type(mlp.act_fn), "forward", lambda self, x: doubled_silu(x))
    with DoublingMode() if how == "mode" else contextlib.nullcontext():
        assert_close(compiled(x), 2 * before)


def test_another_models_function_of_the_same_name_is_not_stock(monkeypatch):
    from transformers.models.glm.modeling_glm import rotate_half

    model, batch = family_models.build("qwen3_vl"), family_models.batch("qwen3_vl")
    accel.patch_all(strict=True)
    monkeypatch.setattr(upstream, "rotate_half", rotate_half)
    patched = model(**batch).logits
    accel.unpatch_all()
    assert_close(patched, model(**batch).logits)


def window_of_three(**options):
    return masking_utils.sdpa_mask(**options | {"allow_is_causal_skip": False}).triu(-2)


@pytest.mark.parametrize("lengths", [[12], [5, 7]], ids=["one sample", "packed"])
@pytest.mark.parametrize("how", ["registered", "local entry", "replaced"])
def test_the_users_mask_function_runs(monkeypatch, lengths, how):
    model, table = family_models.build("qwen3_vl"), masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    batch = pack([{"input_ids": torch.arange(5, 5 + n)} for n in lengths], model.config)
    causal = model(**batch).logits
    if how == "replaced":
        monkeypatch.setattr(upstream, "create_causal_mask", lambda **_: torch.ones(1, 1, 12, 12, dtype=torch.bool))
    else:
        monkeypatch.setitem(
            table._global_mapping if how == "registered" else table._local_mapping, "sdpa", window_of_three
        )
    stock = model(**batch).logits
    assert not torch.allclose(stock, causal, atol=1e-3)
    accel.patch_all(strict=True)
    assert_close(model(**batch).logits, stock)
    assert causes("packed_attention") == {"replaced"}


@pytest.mark.parametrize("part", ["mlp", "input_layernorm"])
def test_symbolic_tracing_records_stock(part):
    module, x = getattr(family_models.build("qwen3_vl").model.language_model.layers[0], part), torch.randn(3, 128)
    stock = module(x)
    accel.patch_all(strict=True)
    assert torch.equal(torch.fx.symbolic_trace(module)(x), stock)
    assert fallbacks() == {("compiling", "torch.fx")}


class Logits(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), use_cache=False).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("qwen3_vl", torch.float32), ("qwen3", torch.bfloat16), on_demand("qwen3_5", torch.float32)],
    ids=str,
)
def test_a_jit_trace_records_stock_even_as_the_first_call(monkeypatch, model_type, dtype):
    batch = family_models.batch(model_type)
    model, inputs = Logits(family_models.build(model_type).to(dtype), list(batch)), tuple(batch.values())
    try:
        stock = torch.jit.trace(model, inputs)(*inputs)
    except RuntimeError:
        pytest.skip("this release of transformers cannot be traced")

    def has_native_bf16():
        torch.ops.mkldnn._is_mkldnn_bf16_supported()  # as the real one does, and which no tracer can record
        return False

    monkeypatch.setattr(build, "has_native_bf16", has_native_bf16)
    monkeypatch.setattr(registry(), "loaded", {})
    accel.patch_all(strict=True)
    assert torch.equal(torch.jit.trace(model, inputs)(*inputs), stock)
    assert causes() == {"compiling"}
    with kernel_calls("cpu") as calls:
        model(*inputs)
    assert calls["swiglu"]


def test_a_guard_that_first_met_another_models_function_takes_the_modules_own_back(monkeypatch):
    from transformers.models.glm.modeling_glm import rotate_half
    from transformers.models.qwen3 import modeling_qwen3

    with monkeypatch.context() as patch:
        patch.setattr(modeling_qwen3, "rotate_half", rotate_half)
        guard = _code.SkippedCode("transformers", (modeling_qwen3, "apply_rotary_pos_emb"))
    assert guard.why_not_stock() is None
    monkeypatch.setattr(modeling_qwen3, "rotate_half", rotate_half)
    assert guard.why_not_stock().subject == "rotate_half"


def test_nothing_of_upstreams_own_is_taken_for_replaced(target):
    """torch_npu, for one, wraps some of PyTorch's functions."""
    for family in BY_TYPE.values():
        if importlib.util.find_spec(f"transformers.models.{family.model_type}"):
            importlib.import_module(family.module)
    accel.patch_all(fused_loss=True, strict=True)
    # Those with a place guard the patches of other libraries, which earlier tests have edited.
    assert {each.why_not_stock() for each in list(_code._all.values()) if not each._place} == {None}


def test_a_models_methods_on_an_object_of_another_class():
    """verl binds them to its processor."""
    model, batch = family_models.build("qwen3_vl").model, family_models.batch("qwen3_vl")
    processor = SimpleNamespace(config=model.config)
    for name in ("get_rope_index", "get_vision_position_ids"):
        if hasattr(model, name):
            setattr(processor, name, MethodType(getattr(type(model), name), processor))
    inputs = {name: batch[name] for name in inspect.signature(model.get_rope_index).parameters if name in batch}
    stock = processor.get_rope_index(**inputs)
    accel.patch_all(strict=True)
    assert_close(processor.get_rope_index(**inputs), stock, 0)
