"""LLaMA-Factory's DPO, and the recipe. `nox -s llamafactory` runs them."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import yaml

import accel
from accel._loss import _head
from accel._loss._factors import Factors
from accel._models import tiny_inputs, tiny_model
from accel.benchmarks.suites.trainers._workload import Sample
from accel.benchmarks.suites.trainers.llamafactory import save_datasets
from documented_runs import assert_same_logs, save_checkpoint, stock_and_patched
from helpers import fallbacks, kernel_calls

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("llamafactory"), reason="LLaMA-Factory is not installed"),
]
PAIRS = [("Blue", "A cat on a mat"), ("A fractal", "Red"), ("Gold", "Grey"), ("Navy and gold", "No")]
# In an epoch. The template ends each answer with a token and a new line.
SCORED = sum(len(answer) + 2 for pair in PAIRS for answer in pair)


@pytest.fixture
def config(tmp_path, monkeypatch):
    """One epoch of two steps. Plain SGD, since Adam would hide a gradient of the wrong scale."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    samples = [Sample(tmp_path / f"{n}.png", "What is it?", *pair) for n, pair in enumerate(PAIRS)]
    for n, sample in enumerate(samples):
        tiny_inputs.generated_image().resize((32 + 8 * n, 32)).save(sample.image)
    save_datasets(tmp_path, samples)
    return {
        "model_name_or_path": save_checkpoint(tmp_path / "model"),
        "template": "qwen3_vl_nothink",
        "dataset_dir": str(tmp_path),
        "cache_dir": str(tmp_path / "cache"),
        "output_dir": str(tmp_path / "output"),
        "dataset": "dpo",
        "stage": "dpo",
        "do_train": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": "none",
    }


def take_logs(folder):
    """Those of the steps, with the evaluation's merged into the last."""
    history = json.loads(Path(folder, "output/trainer_state.json").read_text())["log_history"]
    shutil.rmtree(Path(folder, "output"))
    logs = [entry for entry in history if "loss" in entry]
    logs[-1] |= next((entry for entry in history if "eval_loss" in entry), {})
    return [{k: v for k, v in entry.items() if "time" not in k and "second" not in k} for entry in logs]


def train(config):
    from llamafactory.train.tuner import run_exp

    run_exp(dict(config))
    return take_logs(config["dataset_dir"])


@pytest.fixture
def rows(monkeypatch):
    """The height of each chunk of logits that accel builds."""
    found, logits = [], Factors.logits
    monkeypatch.setattr(Factors, "logits", lambda self: found.append(len(self.hidden)) or logits(self))
    return found


EVALUATED = {"eval_dataset": "dpo", "eval_strategy": "epoch", "per_device_eval_batch_size": 2}
SERVED = {  # with the passes over the data: the policy's and the reference's
    "LoRA": ({}, 2),
    "all the weights": ({"finetuning_type": "full", "freeze_vision_tower": False}, 2),
    "an adapted head": ({"lora_target": "q_proj,lm_head"}, 2),
    "LD-DPO with an SFT term": ({"ld_alpha": 0.3, "pref_ftx": 0.5}, 2),
    "IPO": ({"pref_loss": "ipo"}, 2),
    "ORPO": ({"pref_loss": "orpo"}, 1),
    "SimPO": ({"pref_loss": "simpo"}, 1),
    "evaluation": (EVALUATED, 6),  # after the epoch, and again at the end
}


@pytest.mark.parametrize("case", SERVED)
def test_only_the_answers_go_through_the_head(config, rows, case):
    options, passes = SERVED[case]
    stock = train(config | options)
    accel.patch_all(strict=True, fused_loss=True)
    with kernel_calls("cpu") as calls:
        assert_same_logs(train(config | options), stock)
    assert {"logits/chosen", "logps/rejected"} <= stock[0].keys()
    assert sum(rows) == passes * SCORED
    assert {"cross_entropy", "rms_norm", "add_layer_norm"} <= calls.keys()


def test_sft_sends_only_the_labelled_rows(config, rows):
    accel.patch_all(strict=True, fused_loss=True)
    train(config | {"stage": "sft", "dataset": "sft"})
    assert sum(rows) == sum(len(chosen) + 2 for chosen, _ in PAIRS)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_status_does_not_deny_what_ran(config, stage):
    accel.patch_all(strict=True, fused_loss=True, compact=True)
    train(config | {"stage": stage, "dataset": stage})
    status = accel.status()
    assert any(kernel.calls for kernel in status.kernels if kernel.op == "cross_entropy")
    assert any(patch.has_run for patch in status.patches if patch.name == "fused_loss")
    assert not fallbacks("fused_loss")
    of_trl = [patch for patch in status.patches if patch.module.startswith("trl.") and patch.name != "keep_groups"]
    assert {patch.cause for patch in of_trl} <= {None, "absent"}
    assert "fused_loss" not in str(status)  # it names an option only to say that it was idle or fell back


def test_chunks_are_built_again_in_the_backward(config, rows, monkeypatch):
    stock = train(config)
    monkeypatch.setattr(_head, "CHUNK_BYTES", 8 * 4 * 263)
    accel.patch_all(strict=True, fused_loss=True)
    assert_same_logs(train(config), stock)
    assert (max(rows), sum(rows)) == (8, 3 * SCORED)


def test_bf16(config, rows):
    stock = train(config | {"bf16": True})
    accel.patch_all(strict=True, fused_loss=True)
    for ours, theirs in zip(train(config | {"bf16": True}), stock, strict=True):
        for name in ("loss", "grad_norm", "logps/chosen", "logps/rejected"):
            assert ours[name] == pytest.approx(theirs[name], rel=2e-2)
    assert sum(rows) == 2 * SCORED


def test_an_upcast_head_builds_the_logits(config, rows):
    tiny_model.build().bfloat16().save_pretrained(config["model_name_or_path"])
    config |= {"upcast_lmhead_output": True, "bf16": True, "pref_loss": "simpo"}
    stock = train(config)
    accel.patch_all(strict=True, fused_loss=True, only=["fused_loss"])
    assert train(config)[0]["loss"] == pytest.approx(stock[0]["loss"], rel=1e-4)
    assert rows == []
    assert fallbacks("token_logprobs") == {("hooked", "Linear")}


def test_other_logps_are_left_alone(config, rows, monkeypatch):
    from llamafactory.train.dpo import trainer

    accel.patch_all(strict=True, fused_loss=True)
    stock = trainer.get_batch_logps
    monkeypatch.setattr(trainer, "get_batch_logps", lambda logits, **others: stock(2 * logits, **others))
    train(config)
    assert rows == []
    assert fallbacks("fused_loss") == {("replaced", "get_batch_logps"), ("unsupported", "the model")}  # no labels


def test_a_subclass_gets_the_logits(config, rows, monkeypatch):
    from llamafactory.train.dpo import trainer

    shapes = []

    class Extended(trainer.CustomDPOTrainer):
        def concatenated_forward(self, *args, **kwargs):
            output = super().concatenated_forward(*args, **kwargs)
            shapes.append(output["chosen_logits"].shape)
            return output

    accel.patch_all(strict=True, fused_loss=True)
    monkeypatch.setattr(trainer, "CustomDPOTrainer", Extended)
    train(config)
    assert {shape[2] for shape in shapes} == {263}
    assert rows == []
    assert fallbacks("fused_loss") == {("replaced", "the DPO trainer"), ("unsupported", "the model")}


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_recipe(config, tmp_path, stage):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config | {"stage": stage, "dataset": stage}))
    stock, patched, status = stock_and_patched("llamafactory.md", tmp_path, read=take_logs)
    for entry in (*stock, *patched):  # means over all places, and `compact` computes none of the padding
        entry |= {"logits/chosen": 0, "logits/rejected": 0}
    assert_same_logs(patched, stock)
    assert {"rms_norm", "add_layer_norm", "cross_entropy"} <= {k["op"] for k in status["kernels"] if k["calls"]}
    assert {"fused_loss", "lora", "compact"} <= {patch["name"] for patch in status["patches"] if patch["has_run"]}
