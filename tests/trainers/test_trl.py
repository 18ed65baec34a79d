"""TRL's fused head, and the recipe."""

import shutil

import pytest
import torch

import accel
from accel._loss import _head
from accel._loss._factors import Factors
from accel._models import tiny_inputs, tiny_model
from accel.plugin import is_checking
from documented_runs import SCRIPTS, assert_same_logs, stock_and_patched
from helpers import assert_close, fallbacks, kernel_calls

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
VOCAB = tiny_model.VIDEO + 1


@pytest.fixture
def utils():
    pytest.importorskip("trl", minversion="1.16")
    return pytest.importorskip("trl.trainer.utils")


@pytest.fixture
def rows(utils, monkeypatch):
    """The height of each chunk of logits that accel builds, and of each that TRL's forward does."""
    from trl.kernels import chunked_logprob

    found, logits, fold = {"accel": [], "trl": []}, Factors.logits, chunked_logprob._forward_tile
    monkeypatch.setattr(Factors, "logits", lambda self: found["accel"].append(len(self.hidden)) or logits(self))

    def counted(tile, *args, **kwargs):
        found["trl"] += [] if is_checking() else [len(tile)]
        return fold(tile, *args, **kwargs)

    monkeypatch.setattr(chunked_logprob, "_forward_tile", counted)
    return found


def with_fused_head(utils, device="cpu", settings=(), **options):
    model = tiny_model.build(layers=1).to(device).train()
    model.config.get_text_config().update(dict(settings))
    utils.add_fused_lm_head(model, outputs=OUTPUTS, **options)
    return model


def step(model, first_label=15, **inputs):
    """Six labels by default. One row's last is the most likely token, so that `is_top1` is not all false."""
    batch = tiny_model.batch(model.device)
    labels = batch["input_ids"].masked_fill(torch.arange(18, device=model.device) < first_label, -100)
    if first_label < 18:
        with torch.no_grad():
            labels[0, -1] = model(**batch).logits[0, -2].argmax()
    model.zero_grad()
    output = model(**batch, **inputs, labels=labels, fused_lm_head=True)
    (output.loss + output.entropy.mean()).backward()
    results = {name: value.detach().float().cpu() for name, value in output.items()}
    return results | {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("in_chunks", [False, True])
def test_only_the_scored_rows_go_through_the_head(utils, rows, monkeypatch, target, in_chunks):
    if target.backend == "cuda":
        pytest.skip("TRL has kernels of its own there")
    model = with_fused_head(utils, target.device, temperature=0.7)
    stock = step(model)
    assert stock["is_top1"].any()
    assert rows["trl"] == [34]
    if in_chunks:
        monkeypatch.setattr(_head, "_chunks", lambda factors: [slice(0, 4), slice(4, 8)])
    accel.patch_all(strict=True, fused_loss=True)
    with kernel_calls(target.backend) as calls:
        assert_close(step(model), stock, 1e-4)
    assert rows == {"trl": [34], "accel": [4, 2, 4, 2] if in_chunks else [6]}
    assert calls["cross_entropy"]

    accel.unpatch_all()
    step(model)
    assert rows["trl"] == [34, 34]


def test_no_labels_give_zeros(utils):
    model = with_fused_head(utils)
    stock = step(model, first_label=18)
    accel.patch_all(strict=True, fused_loss=True)
    torch.testing.assert_close(step(model, first_label=18), stock)


LEFT_TO_TRL = {
    "bias": ("unsupported", "the LM head"),
    "score_ids": ("unsupported", "the LM head"),
    "cast": ("dtype", "the LM head's weight"),
}


@pytest.mark.parametrize("case", LEFT_TO_TRL)
def test_what_accel_lacks_is_left_to_trl_on_the_scored_rows(utils, rows, case):
    model, inputs = with_fused_head(utils, cast_lm_head_to_fp32=case == "cast"), {}
    if case == "bias":
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, model.lm_head.out_features))
    elif case == "score_ids":
        pytest.importorskip("trl", minversion="1.17")
        inputs["score_ids"] = torch.arange(3).expand(2, 18, 3)
    else:
        model.bfloat16()
    stock = step(model, **inputs)
    accel.patch_all(strict=True, fused_loss=True, only=["fused_loss"])
    assert_close(step(model, **inputs), stock, 1e-2 if case == "cast" else 1e-4)
    assert rows == {"trl": [34, 6], "accel": []}
    assert fallbacks("fused_loss") == {LEFT_TO_TRL[case]}


@pytest.mark.parametrize(("setting", "value"), [("unpadded_vocab_size", VOCAB - 4), ("logits_mup_width_multiplier", 2)])
def test_a_head_that_the_config_narrows_or_scales_is_left_to_trl(utils, rows, setting, value):
    pytest.importorskip("trl", minversion="1.21")
    plain = step(with_fused_head(utils))
    model = with_fused_head(utils, settings={setting: value})
    stock = step(model)
    assert not torch.allclose(stock["log_probs"], plain["log_probs"])
    accel.patch_all(strict=True, fused_loss=True, only=["fused_loss"])
    assert_close(step(model), stock, 1e-4)
    assert rows == {"trl": [34, 34, 6], "accel": []}
    assert fallbacks("fused_loss") == {("unsupported", "the LM head")}


def test_a_vocabulary_that_fills_the_head_is_fused(utils, rows):
    model = with_fused_head(utils, settings={"unpadded_vocab_size": VOCAB})
    stock = step(model)
    accel.patch_all(strict=True, fused_loss=True)
    assert_close(step(model), stock, 1e-4)
    assert rows == {"trl": [34], "accel": [6]}


def test_trls_own_kernels_are_left_alone(utils, rows, monkeypatch):
    accel.patch_all(strict=True, fused_loss=True)
    monkeypatch.setattr(utils._ChunkedLogProbFunction, "use_triton", lambda device: True)
    step(with_fused_head(utils))
    assert rows == {"trl": [6], "accel": []}
    assert fallbacks("fused_loss") == {("no gain", "TRL's own kernels")}


def test_another_librarys_head_is_left_alone(utils, monkeypatch):
    theirs = type("Theirs", (utils._ChunkedLogProbFunction,), {})
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", theirs)
    with pytest.raises(RuntimeError, match="_ChunkedLogProbFunction has been replaced"):
        accel.patch_all(strict=True, fused_loss=True)
    assert utils._ChunkedLogProbFunction is theirs


def test_compact_leaves_a_label_after_padding_to_stock(utils):
    first_real = int(tiny_model.batch()["attention_mask"][1].argmax())
    stock = step(with_fused_head(utils), first_real)
    accel.patch_all(strict=True, compact=True)
    assert_close(step(with_fused_head(utils), first_real), stock, 1e-4)
    assert fallbacks("compact") == {("unsupported", "a label")}


def test_generate_still_takes_images(utils):
    """It checks its arguments against the signature that TRL's decorator gives the fused forward."""
    options = tiny_model.batch() | {"max_new_tokens": 2, "do_sample": False}
    stock = with_fused_head(utils).eval().generate(**options)
    accel.patch_all(strict=True, fused_loss=True, compact=True)
    assert torch.equal(with_fused_head(utils).eval().generate(**options), stock)


@pytest.mark.on_demand
def test_the_recipe(utils, tmp_path):
    tiny_model.build().save_pretrained(tmp_path / "model")
    processor = tiny_inputs.byte_level_processor(patch_size=4)
    processor.tokenizer.pad_token = "<|endoftext|>"
    processor.save_pretrained(tmp_path / "model")
    shutil.copy(SCRIPTS / "with_trl.py", tmp_path / "train.py")
    stock, patched, status = stock_and_patched("trl.md", tmp_path)
    print({job: found["counts"] for job, found in patched.items()}, status["fallbacks"], status["compact"])
    assert len(patched) == 6
    for job, found in patched.items():
        assert_same_logs(found["logs"], stock[job]["logs"])
        counts = found["counts"]
        assert counts["accel's rows"] == counts["scored"] < stock[job]["counts"]["TRL's rows"]
        assert "TRL's rows" not in counts
        assert {"rms_norm", "add_layer_norm", "cross_entropy", "tokens saved"} <= counts.keys()
