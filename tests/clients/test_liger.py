"""Liger's patch, of the classes or of a loaded model, before and after ours. The result stays Liger's."""

import gc
import importlib
import linecache
from pathlib import Path
from types import MethodType

import family_models
import pytest
import torch
from other_patchers import losses, undone, warnings_in

import accel
import shared_batches
from accel._models._families import BY_TYPE
from helpers import assert_close, kernel_calls

pytestmark = [pytest.mark.rig("triton"), pytest.mark.on_demand]
in_either_order = pytest.mark.parametrize("ours_first", [True, False], ids=["accel first", "accel last"])
at_either_level = pytest.mark.parametrize("of_classes", [True, False], ids=["classes", "instance"])
FAMILIES = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen2_vl", "qwen2_5_vl"]
FAMILIES += ["qwen3", "qwen3_moe", "qwen2", "llama"]


class Scalar(float):
    """The interpreter hands a kernel Python's floats, which cannot be cast."""

    def to(self, dtype):
        return float(self)


@pytest.fixture
def liger(monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
    library = pytest.importorskip("liger_kernel.transformers")
    for name in ("rms_norm", "layer_norm"):  # the interpreter has no libdevice
        norm = importlib.import_module(f"liger_kernel.ops.{name}")
        monkeypatch.setattr(norm, "rsqrt", lambda x, norm=norm: norm.tl.rsqrt(x))
    monkeypatch.setattr("liger_kernel.ops.swiglu.float", Scalar, raising=False)
    with undone():
        yield library


def patched(liger, model_type, of_classes=True, ours_first=True, **options):
    """A model under Liger's defaults and accel."""
    apply = getattr(liger, f"apply_liger_kernel_to_{model_type}")
    model = None if of_classes else family_models.build(model_type)
    if ours_first:
        accel.patch_all(strict=True, **options)
    apply(model=model)
    if not ours_first:
        gc.collect()
        accel.patch_all(strict=True, **options)
    return model or family_models.build(model_type)


def with_and_without(run):
    with kernel_calls("cuda") as calls:
        ours = run()
    status, lost = accel.status(), losses()
    accel.unpatch_all()
    return ours, run(), calls, status, lost


def step(model, batch, **options):
    """Without Liger's loss kernel, which stores twice to one address: the rig takes that for a race."""
    is_ligers = model.forward.__module__.startswith("liger_kernel")
    return shared_batches.step(model, batch, **{"skip_logits": False} if is_ligers else {}, **options)


def generated(model, batch):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(**batch, min_new_tokens=2, max_new_tokens=2, **options).logits)


@pytest.mark.parametrize(
    ("model_type", "of_classes", "ours_first"),
    [
        *[(model_type, each, each) for model_type in FAMILIES for each in (True, False)],
        *[(model_type, each, not each) for model_type in ("qwen3_vl", "qwen3") for each in (True, False)],
    ],
)
def test_all_is_fused_as_without_liger(liger, caplog, model_type, of_classes, ours_first):
    if model_type == "qwen3_moe" and not of_classes:
        pytest.skip("Liger cannot patch a loaded model of this family that has a dense layer")

    def run():
        batch = family_models.batch(model_type)
        return step(model, batch) | {"generated": generated(model, batch)}

    accel.patch_all(skip=["loss"])
    model = family_models.build(model_type)
    with kernel_calls("cuda") as alone:
        run()
    lost_alone = losses()
    accel.unpatch_all()
    model = patched(liger, model_type, of_classes, ours_first)
    ours, theirs, calls, status, lost = with_and_without(run)
    assert_close(ours, theirs, 1e-4)
    assert (lost, warnings_in(caplog)) == (lost_alone, [])
    assert status.decoding.eager_steps == 1
    del calls["linear"], alone["linear"]  # Liger's forward calls the LM head itself
    assert calls == alone


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3"])
@pytest.mark.parametrize("of_classes", [True, False], ids=["classes, accel last", "instance, accel first"])
def test_compact_knows_which_positions_ligers_loss_reads(liger, model_type, of_classes):
    """One label is predicted from the padding before its row."""
    model = patched(liger, model_type, of_classes, not of_classes, compact=True)
    batch = shared_batches.batch_of(shared_batches.GROUP, left=[0, 0, 2])
    if not BY_TYPE[model_type].vision:
        batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    ours, theirs, _, status, _ = with_and_without(lambda: step(model, batch, labels=labels))
    assert_close(ours, theirs, 1e-4)
    assert status.compact.shared_tokens


@at_either_level
def test_ligers_kernels_run_where_the_dtypes_differ(liger, of_classes):
    """With fp32 weights under autocast, stock widens q and k, and Liger does not."""
    model, seen = patched(liger, "qwen3", of_classes), []

    def run():
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            output = model(**family_models.batch("qwen3"))
        seen.append(output.past_key_values.layers[0].keys.dtype)
        return output.logits

    ours, theirs, calls, _, lost = with_and_without(run)
    assert_close(ours, theirs, 2e-2)
    assert seen == [torch.bfloat16] * 2
    assert ("text_norm_rotary", "dtype") in lost
    assert calls["add_rms_norm"]


@at_either_level
@pytest.mark.parametrize(("setting", "value"), [("offset", 1.0), ("casting_mode", "none"), ("eps", 1.0)])
def test_a_norm_with_other_settings_is_called(liger, of_classes, setting, value):
    model = patched(liger, "qwen3", of_classes)
    for layer in model.model.layers:
        setattr(layer.post_attention_layernorm, setting, value)
    with torch.no_grad():
        ours, theirs, calls, _, lost = with_and_without(lambda: model(**family_models.batch("qwen3")).logits)
    assert_close(ours, theirs, 1e-4)
    assert not calls["add_rms_norm"]
    assert ("text_add_norm", "unsupported") in lost


def test_its_kernels_stay_where_accel_has_none(liger):
    model = patched(liger, "qwen3", skip=["cuda"])
    from rigs.triton_interpreter import launches

    launches.clear()
    with torch.no_grad():
        model(**family_models.batch("qwen3"))
    assert (launches["_rms_norm_forward_kernel"], launches["_triton_rope"], launches["_swiglu_forward_kernel"]) == (
        9,
        2,
        2,
    )


def test_a_known_function_in_another_place_is_refused(liger):
    model = patched(liger, "qwen2_vl", of_classes=False)
    norm = model.get_decoder().layers[0].post_attention_layernorm
    norm.forward, norm.bias = MethodType(liger.LigerLayerNorm.forward, norm), torch.zeros_like(norm.weight)
    with torch.no_grad():
        ours, theirs, *_, lost = with_and_without(lambda: model(**family_models.batch("qwen2_vl")).logits)
    assert_close(ours, theirs, 1e-4)
    assert ("text_add_norm", "hooked") in lost


def edited(module, name, old, new, folder, monkeypatch):
    """The name as a release with that edit would have it."""
    source, file = Path(module.__file__).read_text(), folder / "edited.py"
    assert old in source
    file.write_text(source.replace(old, new))
    linecache.checkcache()
    namespace = {"__name__": module.__name__, "__file__": str(file)}
    exec(compile(file.read_text(), str(file), "exec"), namespace)
    monkeypatch.setattr("liger_kernel.transformers.monkey_patch." + name, namespace[name])


@in_either_order
@at_either_level
@pytest.mark.parametrize(
    "edit",
    [
        ("rms_norm", "LigerRMSNorm", "            self.weight,", "            2 * self.weight,"),
        ("rope", "liger_rotary_pos_emb", '("rope", q, k, cos, sin', '("rope", q, k, cos, -sin'),
    ],
    ids=["norm", "rotary"],
)
def test_an_edited_copy_is_left_alone(liger, tmp_path, monkeypatch, edit, of_classes, ours_first):
    edited(importlib.import_module(f"liger_kernel.transformers.{edit[0]}"), *edit[1:], tmp_path, monkeypatch)
    model = None if of_classes else family_models.build("qwen3_vl")
    steps = [lambda: accel.patch_all(compact=True), lambda: liger.apply_liger_kernel_to_qwen3_vl(model=model)]
    for each in steps if ours_first else reversed(steps):
        each()
    model, batch = model or family_models.build("qwen3_vl"), shared_batches.batch_of(shared_batches.GROUP)
    with torch.no_grad():
        real = batch["attention_mask"].bool()
        ours, theirs, calls, status, lost = with_and_without(lambda: model(**batch).logits[real])
    assert_close(ours, theirs, 1e-4)
    assert not calls["norm_rotary_qk"]
    assert not status.compact.shared_tokens
    assert ("compact", "replaced") in lost
