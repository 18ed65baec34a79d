"""The recipe for transformers' Trainer with PEFT."""

import shutil

import pytest

from accel._models import tiny_model
from documented_runs import SCRIPTS, assert_same_logs, stock_and_patched


@pytest.mark.on_demand
def test_the_recipe(tmp_path):
    pytest.importorskip("peft")
    tiny_model.build().save_pretrained(tmp_path / "model")
    shutil.copy(SCRIPTS / "with_peft.py", tmp_path / "train.py")
    stock, patched, status = stock_and_patched("fine-tuning.md", tmp_path)
    assert list(patched) == ["all-linear", "adapted head", "saved head"]
    for job, found in patched.items():
        assert_same_logs(found["logs"], stock[job]["logs"])
        counts = found["counts"]
        assert counts["accel's rows"] == counts["scored"] == 12
        assert {"rms_norm", "cross_entropy", "tokens saved"} <= counts.keys()
    assert any(patch["has_run"] for patch in status["patches"] if patch["name"] == "lora")
