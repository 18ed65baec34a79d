from collections import Counter

import pytest
import torch

import accel
from accel._models import tiny_model
from helpers import fallbacks, kernel_calls

ALL = {"rms_norm": 3, "add_rms_norm": 2, "add_layer_norm": 4, "swiglu": 2, "rotary_qk": 4, "norm_rotary_qk": 2}


@pytest.fixture(scope="module")
def forward():
    model, batch = tiny_model.build(), tiny_model.batch()

    def run():
        with kernel_calls("cpu") as calls, torch.no_grad():
            model.model(**{name: value for name, value in batch.items() if name != "labels"})
        del calls["linear"]  # whether that serves these rows depends on the CPU
        return calls

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ALL),
        ({"only": "text_norm"}, {"rms_norm": 9}),
        ({"only": ["swiglu", "vision_rotary"]}, {"swiglu": 2, "rotary_qk": 4}),
        ({"only": ["rotary_mul"]}, {"rotary_qk": 6}),
        ({"only": ["cpu"]}, ALL),
        ({"only": ["cuda"]}, {}),
        ({"only": ["cpu", "text_mlp"]}, {"swiglu": 2}),
        ({"only": ["text_mlp", "text_norm"], "skip": ["rms_norm"]}, {"swiglu": 2}),
        ({"only": ["rms_norm", "rotary_mul"]}, {"rms_norm": 3, "add_rms_norm": 2, "rotary_qk": 4, "norm_rotary_qk": 2}),
        ({"skip": {"text_norm_rotary"}}, ALL | {"rms_norm": 7, "rotary_qk": 6, "norm_rotary_qk": 0}),
        ({"skip": "Rotary_Mul, swiglu"}, {"rms_norm": 7, "add_rms_norm": 2, "add_layer_norm": 4}),
        ({"skip": iter(["cpu"])}, {}),
    ],
)
def test_only_and_skip(forward, options, expected):
    accel.patch_all(skip="text_norm")  # the latest call holds
    accel.patch_all(**options)
    assert forward() == Counter(expected)


def test_status_says_what_is_switched_off(forward, monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", " SwiGLU ,, Vision_Rotary  CUDA")
    status = accel.patch_all(skip="text_norm")
    assert forward() == {"add_rms_norm": 2, "add_layer_norm": 4, "norm_rotary_qk": 2}
    off = {p.name for p in status.patches if p.cause == "switched off"}
    assert off == {"text_norm", "vision_rotary", "text_mlp", "vision_mlp", "vllm_mlp"}
    opt_in = {"fused_loss", "mixed_batches", "compact", "keep_groups", "reuse", "uint8_pixels"}
    assert {p.name for p in status.patches if p.cause == "not asked for"} == opt_in
    assert [b.name for b in status.backends if b.state == "skipped"] == ["cuda"]


@pytest.mark.parametrize(("value", "expected"), [("1", {}), (" True ", {}), ("0", ALL), ("OFF", ALL), ("", ALL)])
def test_disable(forward, monkeypatch, value, expected):
    monkeypatch.setenv("ACCEL_DISABLE", value)
    status = accel.patch_all(strict=True)
    assert forward() == expected
    assert any(p.state == "applied" for p in status.patches) == bool(expected)


def test_the_environment_governs_ops_that_are_called_directly(monkeypatch):
    monkeypatch.setenv("ACCEL_SKIP", "swiglu")
    accel.unpatch_all()
    with kernel_calls("cpu") as calls:
        accel.ops.swiglu(torch.ones(8), torch.ones(8))
    assert not calls
    assert fallbacks() == {("switched off", "ACCEL_SKIP")}


@pytest.mark.parametrize("source", ["only", "skip", "ACCEL_SKIP"])
def test_an_unknown_name_lists_the_choices_and_changes_nothing(forward, monkeypatch, source):
    accel.patch_all()
    options = {} if source.isupper() else {source: ["rmsnorm"]}
    monkeypatch.setenv("ACCEL_SKIP", "" if options else "rmsnorm")
    with pytest.raises(ValueError, match=rf"'rmsnorm' in {source} \(did you mean rms_norm\?\).*text_mlp.*swiglu.*npu"):
        accel.patch_all(**options)
    assert forward() == ALL


def test_other_mistakes(monkeypatch):
    with pytest.raises(TypeError, match="skip takes a name or a list of names"):
        accel.patch_all(skip=[accel.ops.swiglu])
    with pytest.raises(TypeError, match=r"no option 'compat'. Choose from .*compact"):
        accel.patch_all(compat=True)
    monkeypatch.setenv("ACCEL_DISABLE", "maybe")
    with pytest.raises(ValueError, match=r"ACCEL_DISABLE is 'maybe'\. Choose from 1"):
        accel.patch_all()
