"""Each test here runs a real client on stock and then patched, and compares what comes out."""

import pytest

import accel
from accel._models import tiny_inputs, tiny_model
from helpers import assert_close, kernel_calls


@pytest.fixture
def like_stock():
    """Returns the calls that kernels served. `run` builds all that it uses, and returns tensors."""

    def compare(run, tolerance=1e-4, **options):
        stock = run()
        accel.patch_all(strict=True, **options)
        with kernel_calls("cpu") as calls:
            assert_close(run(), stock, tolerance)
        assert calls["rms_norm"], accel.status()
        return calls

    return compare


@pytest.fixture
def checkpoint(tmp_path):
    """Saves a tiny model and its processor, and returns the folder."""

    def save(model_type="qwen3_vl"):
        tiny_model.build(model_type).save_pretrained(tmp_path / model_type)
        processor = tiny_inputs.byte_level_processor(patch_size=4)
        processor.tokenizer.pad_token = "<|endoftext|>"
        processor.save_pretrained(tmp_path / model_type)
        return str(tmp_path / model_type)

    return save
