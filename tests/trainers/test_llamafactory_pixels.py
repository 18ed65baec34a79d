"""LLaMA-Factory under `uint8_pixels`. `nox -s llamafactory` runs it."""

import pytest
from trainers import test_llamafactory
from trainers.test_llamafactory import train

import accel
from documented_runs import assert_same_logs
from helpers import fallbacks

pytestmark, config = test_llamafactory.pytestmark, test_llamafactory.config


@pytest.mark.parametrize(
    "options", [{"stage": "sft", "dataset": "sft"}, {}, {"bf16": True}], ids=["SFT", "DPO", "DPO in bf16"]
)
def test_stocks_logs(config, options):
    stock = train(config | options)
    accel.patch_all(only="uint8_pixels", uint8_pixels=True, strict=True)
    assert_same_logs(train(config | options), stock)
    assert not fallbacks("uint8_pixels")
    assert any(patch.has_run for patch in accel.status().patches if patch.name == "uint8_pixels")
