"""The patches against transformers' own source, with changes planted in it, and beside other patchers."""

import functools
import importlib.util
import inspect
import linecache
import sys
import traceback
from pathlib import Path

import family_models
import pytest
import torch
from torch import nn
from transformers.models.qwen3_vl import modeling_qwen3_vl as upstream

import accel
from accel._models import tiny_model
from helpers import assert_close, causes, fallbacks, kernel_calls, on_demand


def is_refused(patch):
    return patch.state != "applied" and patch.cause != "not asked for"


def states():
    return {p.name: p.cause or p.state for p in accel.status().patches if p.module == upstream.__name__}


def refused(module=upstream):
    return {p.name for p in accel.status().patches if p.module == module.__name__ and is_refused(p)}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Puts an edited copy of the installed modeling file in the module's place."""

    def load(old="", new="", upstream=upstream):
        source = Path(upstream.__file__).read_text()
        assert old in source
        path = tmp_path.joinpath(*Path(upstream.__file__).parts[-2:])
        path.parent.mkdir()
        path.write_text(source.replace(old, new) if old else source)
        spec = importlib.util.spec_from_file_location(upstream.__name__, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, upstream.__name__, module)
        spec.loader.exec_module(module)
        return module

    return load


MLP = "down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))"


NORMS = {"text_norm", "text_add_norm", "text_norm_rotary"}
ROTATIONS = {"text_rotary", "text_norm_rotary", "vision_rotary"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("self.weight * hidden_states", "(1 + self.weight) * hidden_states", NORMS),
        on_demand("variance + self.variance_epsilon)", "variance) + self.variance_epsilon", NORMS),
        ("self.up_proj(x))", "self.up_proj(x).clamp(max=7))", {"text_mlp"}),
        on_demand("self.up_proj(x))", "self.up_proj(self))", {"text_mlp"}),
        (MLP, f"{MLP}; {MLP}", {"text_mlp"}),
        ("(-x2, x1)", "(x2, -x1)", ROTATIONS),
        on_demand("q_embed = (q * cos)", "k = (q * cos)", ROTATIONS),
        ("q, k = q.float(), k.float()", "q, k = q.half(), k.half()", {"vision_rotary"}),
        ("class Qwen3VLTextMLP(", "Qwen3VLTextMLP = None\nclass Renamed(", {"text_mlp", "linear"}),
        ("= residual + hidden_states", "= residual + 0.5 * hidden_states", {"text_add_norm"}),
        ("self.k_norm(self.k_proj(", "self.q_norm(self.k_proj(", {"text_norm_rotary"}),
        on_demand("cos = cos.unsqueeze(unsqueeze_dim)", "cos = -cos.unsqueeze(unsqueeze_dim)", {"text_norm_rotary"}),
        (")).view(-1, self.embed_dim)", ")).relu().view(-1, self.embed_dim)", {"vision_patch_embed"}),
        on_demand("permute(1, 0, 2, 3)", "flip(1).permute(1, 0, 2, 3)", {"vision_rotary"}),
        ("self.mlp(self.norm2(hidden_states))", "self.mlp(self.norm1(hidden_states))", {"vision_add_norm"}),
        ("is_causal=False", "is_causal=True", {"vision_attention"}),
        ("lengths = cu_seqlens[1:] - ", "lengths = cu_seqlens[1:] + 1 - ", {"vision_grids"}),
        (" + visual_embeds", " - visual_embeds", {"deepstack"}),
        on_demand("[video_mask_joint, :] = vid_embed", "[video_mask_joint, :] = 2 * vid_embed", {"deepstack"}),
        # These change no meaning of what is fused.
        ("q_embed = (q * cos)", "q_embed = (  # a comment\nq * cos)", set()),
        (MLP, f"x = 2 * x; {MLP}", set()),
    ],
)
def test_planted_changes(edited, caplog, old, new, expected):
    edited(old, new)
    accel.patch_all()
    accel.patch_all()
    assert refused() == expected
    assert caplog.text.count("cannot be applied") == len(expected)


_WITH_A_NORM = {"text_norm", "text_add_norm", "text_norm_rotary"}


@pytest.mark.parametrize(
    ("model_type", "old", "new", "expected"),
    [
        ("qwen3_5", "1.0 + self.weight.float()", "2.0 + self.weight.float()", _WITH_A_NORM),
        on_demand("qwen3_5", "keepdim=True) + self.eps)", "keepdim=True)) + self.eps", _WITH_A_NORM),
        on_demand(
            "qwen3_5", "self.weight * hidden_states.to(input_dtype)", "self.weight * hidden_states", {"text_norm"}
        ),
        on_demand(
            "qwen3_5", "(rotate_half(k_rot) * sin)", "(rotate_half(k_rot) * -sin)", {"text_rotary", "text_norm_rotary"}
        ),
        ("qwen2_5_vl", "* self.up_proj(hidden_state))", "+ self.up_proj(hidden_state))", {"vision_mlp"}),
        ("qwen2_5_vl", "self.mlp(self.norm2(", "self.mlp(self.norm1(", {"vision_add_rms_norm"}),
    ],
)
def test_planted_changes_in_other_families(edited, model_type, old, new, expected):
    module = sys.modules[family_models.model_class(model_type).__module__]
    accel.patch_all()
    anyway = refused(module)  # early releases of a family lack some patches
    accel.unpatch_all()
    edited(old, new, module)
    accel.patch_all()
    assert refused(module) - anyway == expected


def test_statements_around_the_match_still_run(edited):
    config = tiny_model.build().config  # first, or transformers would remember the edited classes for good
    module = edited(MLP, f"x = 2 * x; {MLP}; down_proj = down_proj + 1")
    mlp, x = module.Qwen3VLTextMLP(config.text_config), torch.randn(3, 128)
    stock = mlp(x)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(mlp(x), stock)
    assert calls == {"swiglu": 1}


def test_a_decorator_of_upstream_that_hides_its_function_still_runs(edited):
    config = tiny_model.build().config
    decorate = "Qwen3VLTextMLP.forward = (lambda inner: lambda self, x: 2 * inner(self, x))(Qwen3VLTextMLP.forward)"
    mlp, x = edited("__all__ = ", f"{decorate}\n__all__ = ").Qwen3VLTextMLP(config.text_config), torch.randn(3, 128)
    stock = mlp(x)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(mlp(x), stock)
    assert calls == {"swiglu": 1}


def test_strict_raises_and_leaves_things_as_they_were(edited):
    edited("(-x2, x1)", "(x2, -x1)")
    accel.patch_all(only="text_mlp")
    with pytest.raises(RuntimeError, match=r"text_rotary.*rotate_half is not a version that accel knows"):
        accel.patch_all(strict=True)
    applied = {name for name, state in states().items() if state == "applied"}
    assert applied - {"compressed_tensors"} == {"text_mlp", "status", "closed_blocks"}  # which another test may import


@pytest.mark.parametrize(("damage", "cause"), [("delete", "unsupported"), ("upgrade", "replaced")])
def test_source_that_is_not_the_running_code(edited, damage, cause):
    file = Path(edited("(-x2, x1)", "(x2, -x1)").__file__)
    file.unlink() if damage == "delete" else file.write_text(Path(upstream.__file__).read_text())
    linecache.clearcache()
    accel.patch_all()
    assert states()["text_rotary"] == cause


def test_only_rank_0_warns(edited, caplog, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    edited("(-x2, x1)", "(x2, -x1)")
    accel.patch_all()
    assert refused()
    assert not caplog.records


@pytest.mark.parametrize("ours_first", [False, True])
def test_another_library_keeps_what_it_replaced(monkeypatch, ours_first):
    class TheirNorm(nn.Module):
        def forward(self, x):
            return x

    if ours_first:
        accel.patch_all()
    monkeypatch.setattr(upstream, "Qwen3VLTextRMSNorm", TheirNorm)
    monkeypatch.setattr(upstream, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    stock_forward = upstream.Qwen3VLTextMLP.forward
    monkeypatch.setattr(upstream.Qwen3VLTextMLP, "forward", functools.wraps(stock_forward)(lambda self, x: x))
    if not ours_first:
        accel.patch_all()
    # Fusions that were in place first check their callees at each call.
    assert refused() == {"text_mlp", "text_rotary", "linear"} | ({"text_norm"} if ours_first else NORMS)
    assert states()["text_mlp"] == "replaced"
    accel.unpatch_all()
    assert upstream.Qwen3VLTextMLP.forward(None, 7) == 7
    assert stock_forward.__code__.co_filename == upstream.__file__


def test_rotate_half_replaced_after_patching(monkeypatch):
    model, batch = tiny_model.build(), tiny_model.batch()
    accel.patch_all(strict=True)
    monkeypatch.setattr(upstream, "rotate_half", lambda x: x.flip(-1))
    with kernel_calls("cpu") as calls:
        patched = model(**batch).logits
    assert calls.keys().isdisjoint({"rotary_qk", "norm_rotary_qk"})
    assert fallbacks("text_rotary") == {("replaced", "rotate_half")}
    accel.unpatch_all()
    assert_close(patched, model(**batch).logits)


def doubled(module, args, output=None):
    return 2 * (args[0] if output is None else output)


@pytest.mark.parametrize(
    ("cause", "meddle"),
    [
        ("unsupported", lambda mlp, patch: setattr(mlp, "act_fn", nn.GELU())),
        ("hooked", lambda mlp, patch: setattr(mlp.act_fn, "forward", torch.tanh)),
        ("replaced", lambda mlp, patch: patch.setattr(type(mlp.act_fn), "forward", lambda self, x: x)),
        ("hooked", lambda mlp, patch: mlp.act_fn.register_forward_hook(doubled)),
        ("hooked", lambda mlp, patch: mlp.act_fn.register_forward_pre_hook(doubled)),
        ("hooked", lambda mlp, patch: mlp.act_fn.register_full_backward_hook(doubled_gradient)),
        ("hooked", lambda mlp, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, doubled)),
    ],
)
def test_an_activation_that_is_not_bare_is_called(monkeypatch, cause, meddle):
    mlp, x = tiny_model.build().model.language_model.layers[0].mlp, torch.randn(3, 128, requires_grad=True)
    accel.patch_all(strict=True)
    meddle(mlp, monkeypatch)
    patched = mlp(x), *torch.autograd.grad(mlp(x).sum(), x)
    assert causes("text_mlp") == {cause}
    accel.unpatch_all()
    assert_close(patched, (mlp(x), *torch.autograd.grad(mlp(x).sum(), x)), 0)


def doubled_gradient(module, input_gradients, output_gradients):
    return (2 * input_gradients[0],)


def test_a_norm_weight_of_another_shape_broadcasts_as_in_stock():
    norm, x = upstream.Qwen3VLTextRMSNorm((4, 8)), torch.randn(3, 4, 8)
    stock = norm(x)
    accel.patch_all(strict=True)
    assert torch.equal(norm(x), stock)


def test_signatures_and_source_stay_and_tracebacks_show_the_spliced_text():
    norm = upstream.Qwen3VLTextRMSNorm(8, eps=None)
    signature = inspect.signature(norm.forward)
    methods = norm.forward, upstream.Qwen3VLForConditionalGeneration.forward, upstream.apply_rotary_pos_emb_vision
    sources = list(map(inspect.getsourcelines, methods))
    accel.patch_all(strict=True)
    assert inspect.signature(norm.forward) == signature
    assert list(map(inspect.getsourcelines, methods)) == sources, "other libraries rewrite a model from its source"
    with pytest.raises(TypeError) as raised:
        norm(torch.ones(8))
    assert "return _accel_rms_norm(hidden_states" in "".join(traceback.format_exception(raised.value))
