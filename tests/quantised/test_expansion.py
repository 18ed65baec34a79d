"""The user is told once when transformers expands a packed checkpoint, with the sizes."""

import re

import pytest
import torch

import accel
from helpers import fallbacks, on_demand
from shared_batches import GROUP, as_text, batch_of, like_stock, real_in

BATCH = batch_of(as_text(GROUP))


def megabytes(model):
    return sum(weight.nbytes for weight in model.parameters()) / 1e6


def sizes_told(caplog):
    [warning] = [entry.getMessage() for entry in caplog.records if entry.name == "accel"]
    [fallback] = [fallback for fallback in accel.status().fallbacks if fallback.name == "packed_weights"]
    assert fallback.reason in warning
    return [float(size) for size in re.findall(r"([\d.]+) MB", warning)]


@pytest.mark.parametrize("name", ["ct int4", on_demand("ct fp8 by token")])
def test_compressed_tensors(checkpoints, caplog, name):
    model = checkpoints.load(name)
    accel.patch_all(strict=True)
    packed = megabytes(model)
    for _ in range(2):
        model(**BATCH)
    assert fallbacks("packed_weights") == {("quantised", "the compressed-tensors checkpoint")}
    assert sizes_told(caplog) == pytest.approx([packed, megabytes(model)], abs=0.01)


@pytest.mark.on_demand
def test_the_first_forward_is_compact_too(checkpoints):
    run = torch.no_grad()(lambda: checkpoints.load("ct int4")(**BATCH).logits[real_in(BATCH)])
    assert like_stock(run).shared_tokens == 21


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may run FP8")
def test_fp8_without_a_gpu(checkpoints, caplog):
    packed = (checkpoints.saved("fp8") / "model.safetensors").stat().st_size / 1e6
    accel.patch_all(strict=True)
    model = checkpoints.load("fp8")
    assert fallbacks("packed_weights") == {("quantised", "the FP8 checkpoint")}
    assert sizes_told(caplog) == pytest.approx([packed, megabytes(model)], abs=0.01)
    assert like_stock(torch.no_grad()(lambda: model(**BATCH).logits[real_in(BATCH)])).shared_tokens == 21


@pytest.mark.parametrize(("name", "config"), [("fp8", "FineGrainedFP8Config"), ("ct int4", "CompressedTensorsConfig")])
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.on_demand
def test_whoever_asks_for_it_is_not_told(checkpoints, name, config):
    transformers = pytest.importorskip("transformers", "5.27")
    if name != "fp8":
        pytest.importorskip("compressed_tensors")
    accel.patch_all(strict=True)
    checkpoints.load(name, quantization_config=getattr(transformers, config)(dequantize=True))(**BATCH)
    assert not fallbacks()
