"""transformers' Trainer, and TRL's. The optimizer is plain SGD, since Adam would hide a gradient of the wrong scale."""

from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

import accel
from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from accel.ops._lora import projections
from helpers import assert_close, kernel_calls, run_python

with_and_without_logits = pytest.mark.parametrize("fused_loss", [False, True], ids=["logits", "fused_loss"])
COMMON = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "gradient_accumulation_steps": 2,
}
COMMON |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.8}
SAMPLING |= {"generation_kwargs": {"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1))}}


def load(folder, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


def trainable(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def outcome(trainer, *logged, **options):
    """The change to the weights, and the logged figures."""
    start = trainable(trainer.model)
    trainer.train(**options)
    history = trainer.state.log_history
    results = {name: torch.tensor([entry[name] for entry in history if name in entry]) for name in logged}
    results["update"] = trainable(trainer.model) - start
    assert [name for name, values in results.items() if not values.any()] == []
    return results


def labelled(samples):
    """Each batch has another number of labels, which accumulation has to weigh."""
    batch, index = tiny_model.batch(), samples[0]["index"]
    return batch | {"labels": batch["input_ids"].masked_fill(torch.arange(18) < 7 + index, -100)}


def new_trainer(folder, output, **options):
    def metrics(predictions):
        logits = predictions.predictions
        return {"top_logit": (logits[0] if isinstance(logits, tuple) else logits)[:, -1].max()}

    options |= {"max_steps": 4, "per_device_train_batch_size": 1, "eval_strategy": "steps", "eval_steps": 2}
    return transformers.Trainer(
        load(folder),
        transformers.TrainingArguments(output, save_steps=2, remove_unused_columns=False, **COMMON, **options),
        data_collator=labelled,
        train_dataset=[{"index": index} for index in range(8)],
        eval_dataset=[{"index": 0}],
        compute_metrics=metrics,
    )


@with_and_without_logits
@pytest.mark.parametrize("model_type", ["qwen3_vl", pytest.param("qwen3_vl_moe", marks=pytest.mark.on_demand)])
def test_trainer_accumulates_checkpoints_evaluates_and_resumes(
    like_stock, checkpoint, tmp_path, model_type, fused_loss
):
    folder, logged = checkpoint(model_type), ("loss", "eval_loss", "eval_top_logit")

    def run():
        whole = outcome(new_trainer(folder, tmp_path / "a", gradient_checkpointing=True), *logged)
        resumed = new_trainer(folder, tmp_path / "b", gradient_checkpointing=True)
        assert_close(outcome(resumed, *logged, resume_from_checkpoint=str(tmp_path / "a/checkpoint-2")), whole)
        return whole

    calls = like_stock(run, fused_loss=fused_loss)
    assert calls["experts"] or model_type == "qwen3_vl"


@pytest.mark.on_demand
@with_and_without_logits
def test_trainer_with_label_smoothing_reads_the_logits(like_stock, checkpoint, tmp_path, fused_loss):
    folder = checkpoint()
    like_stock(
        lambda: outcome(new_trainer(folder, tmp_path, label_smoothing_factor=0.1), "loss"), fused_loss=fused_loss
    )


@pytest.mark.on_demand
def test_what_was_saved_when_patched_loads_without_accel(checkpoint, tmp_path):
    accel.patch_all(strict=True, fused_loss=True)
    for model_type in MODEL_TYPES:
        trainer = new_trainer(checkpoint(model_type), tmp_path / model_type)
        trainer.train()
        with kernel_calls("cpu") as calls, torch.no_grad():
            logits = trainer.model.eval()(**tiny_model.batch()).logits[:, -1]
        assert calls["rms_norm"]
        torch.save((tiny_model.batch(), logits), tmp_path / model_type / "expected.pt")
    run_python(f"""
        import pathlib, sys
        sys.modules["accel"] = None  # importing it now raises
        import torch, transformers
        for model_type in {MODEL_TYPES}:
            folder = pathlib.Path({str(tmp_path)!r}, model_type)
            model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "checkpoint-4")
            batch, logits = torch.load(folder / "expected.pt")
            torch.testing.assert_close(model(**batch).logits[:, -1], logits, atol=1e-4, rtol=0)
            for name in ("optimizer.pt", "training_args.bin"):
                torch.load(folder / "checkpoint-4" / name, weights_only=False)
    """)


def turn(role, text):
    return [{"role": role, "content": text}]


def with_images(answers):
    rows = [
        {
            "prompt": turn("user", "What is it" + "?" * n),
            "images": [Image.new("RGB", (16 + 8 * n, 16), (60 * n, 9, 200))],
        }
        | ({"completion": turn("assistant", "Blue" + " sky" * n)} if answers else {})
        for n in range(4)
    ]
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.on_demand
@with_and_without_logits
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_trls_sft_with_images(like_stock, checkpoint, tmp_path, model_type, fused_loss):
    trl, folder = pytest.importorskip("trl"), checkpoint(model_type)

    def run():
        torch.manual_seed(0)
        config = trl.SFTConfig(tmp_path, max_steps=2, per_device_train_batch_size=2, save_strategy="no", **COMMON)
        trainer = trl.SFTTrainer(load(folder), config, train_dataset=with_images(answers=True))
        return outcome(trainer, "loss", "entropy")

    assert like_stock(run, fused_loss=fused_loss)["add_layer_norm"], "the vision tower ran"


def mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


@pytest.mark.on_demand
@with_and_without_logits
def test_trls_grpo_with_images(like_stock, checkpoint, tmp_path, fused_loss):
    trl, folder = pytest.importorskip("trl"), checkpoint()

    def run():
        config = trl.GRPOConfig(
            tmp_path, max_steps=2, per_device_train_batch_size=2, beta=0.1, save_strategy="no", **SAMPLING, **COMMON
        )
        return outcome(
            trl.GRPOTrainer(load(folder), mean_token, config, with_images(answers=False)), "reward", "entropy"
        )

    assert like_stock(run, fused_loss=fused_loss)["add_layer_norm"], "the vision tower ran"


def adapters():
    options = {"target_modules": "all-linear", "lora_dropout": 0.1, "init_lora_weights": False, "lora_alpha": 1}
    return pytest.importorskip("peft").LoraConfig(**options)


def plain_trainer(model, output, **options):
    arguments = transformers.TrainingArguments(output, remove_unused_columns=False, **options)
    model = pytest.importorskip("peft").get_peft_model(model, adapters())
    return transformers.Trainer(model, arguments, labelled, [{"index": index} for index in range(8)])


def sft(model, output, **options):
    trl = pytest.importorskip("trl")
    config = trl.SFTConfig(output, **options)
    return trl.SFTTrainer(model, config, train_dataset=with_images(answers=True), peft_config=adapters())


def dpo(model, output, **options):
    trl, pairs = pytest.importorskip("trl"), with_images(answers=True).rename_column("completion", "chosen")
    pairs = pairs.map(lambda row: {"rejected": turn("assistant", "Red")})
    return trl.DPOTrainer(model, args=trl.DPOConfig(output, **options), train_dataset=pairs, peft_config=adapters())


def grpo(model, output, **options):
    trl = pytest.importorskip("trl")
    config = trl.GRPOConfig(output, beta=0.1, **SAMPLING, **options)
    return trl.GRPOTrainer(model, mean_token, config, with_images(answers=False), peft_config=adapters())


@pytest.mark.on_demand
@pytest.mark.parametrize("in_4bit", [False, True], ids=["LoRA", "QLoRA"])
@pytest.mark.parametrize("new", [plain_trainer, sft, dpo, grpo])
def test_adapters_with_dropout_and_checkpointing(like_stock, checkpoint, tmp_path, new, in_4bit):
    folder, loading = checkpoint(), {}
    if in_4bit:
        pytest.importorskip("bitsandbytes")
        loading["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True)

    def run():
        torch.manual_seed(0)
        options = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
        trainer = new(load(folder, **loading), tmp_path, save_strategy="no", **options, **COMMON)
        for parameter in filter(lambda p: p.requires_grad, trainer.model.parameters()):
            parameter.data = parameter.data.float()  # TRL makes QLoRA's bf16, in which the update is mostly rounding
        return outcome(trainer, "loss")

    with mock.patch.object(projections, "_gradients", wraps=projections._gradients) as fused_backward:
        like_stock(run, fused_loss=True)
    assert fused_backward.called, accel.status()
