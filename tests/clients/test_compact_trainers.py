"""TRL's GRPO and DPO under `compact=True`: stock's losses and updates, with prompts and images computed once."""

import family_models
import pytest
import torch
from clients.test_trainers import COMMON, load, outcome, turn
from PIL import Image

import accel
from accel._models import tiny_inputs, tiny_model
from helpers import fallbacks
from rigs import flash_attn
from shared_batches import like_stock, saving

pytestmark = pytest.mark.on_demand
with_and_without_adapters = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
GROUP = 4


def dataset(*answers):
    """Every prompt has another length, and an image of its own."""
    rows = [
        {
            "prompt": turn("user", "What is it" + "?" * n),
            "images": [Image.new("RGB", (16 + 8 * n, 16), (60 * n, 9, 200))],
        }
        | {name: turn("assistant", name + " sky" * n) for name in answers}
        for n in range(4)
    ]
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def adapters(wanted, dropout=0.0):
    # Not the usual zeros, with which the policy would start as its own reference.
    options = {"target_modules": ["q_proj", "up_proj", "qkv"], "lora_dropout": dropout, "init_lora_weights": False}
    return pytest.importorskip("peft").LoraConfig(**options) if wanted else None


def grpo(folder, peft_config=None, **options):
    """A step of two groups, by default in one micro-batch."""

    def mean_token(completion_ids, **_):
        return [sum(ids) / len(ids) for ids in completion_ids]

    trl = pytest.importorskip("trl")
    # Of 256 bytes, the last 40 end an answer. So the answers differ in length.
    sampling = {
        "suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1)),
        "eos_token_id": [*range(216, 256)],
    }
    settings = COMMON | {"per_device_train_batch_size": 2 * GROUP, "gradient_accumulation_steps": 1, "max_steps": 2}
    settings |= {"num_generations": GROUP, "max_completion_length": 6, "generation_kwargs": sampling, "beta": 0.1}
    torch.manual_seed(0)
    config = trl.GRPOConfig(folder, save_strategy="no", **settings | options)
    return trl.GRPOTrainer(load(folder), mean_token, config, dataset(), peft_config=peft_config)


def savings_of(owner, method):
    """The list gets what was saved in each call of the method."""
    original, savings = getattr(owner, method), []

    def watched(*args, **options):
        with saving() as saved:
            result = original(*args, **options)
        savings.append(saved)
        return result

    setattr(owner, method, watched)
    return savings


def grpo_like_stock(folder, lora=False, **options):
    """What was saved in each rollout, and in each forward of an update."""
    savings = []

    def run():
        trainer = grpo(folder, adapters(lora), **options)
        savings[:] = savings_of(trainer, "_generate"), savings_of(trainer, "compute_loss")
        return outcome(trainer, "loss", "reward", "entropy", "kl")

    like_stock(run)
    return savings


@pytest.mark.parametrize(("model_type", "lora"), [("qwen3_vl", False), ("qwen3_vl", True), ("qwen3_vl_moe", False)])
def test_grpo_computes_each_prompt_once(checkpoint, model_type, lora):
    rollouts, updates = grpo_like_stock(checkpoint(model_type), lora)
    assert (len(rollouts), len(updates), fallbacks("compact")) == (2, 2, set())
    for rollout, update in zip(rollouts, updates, strict=True):
        copies = (rollout.tokens - rollout.padding_tokens) * (GROUP - 1) // GROUP
        for saved in (rollout, update):
            assert saved.shared_tokens >= copies > 0
            assert saved.padding_tokens
            assert saved.shared_patches == saved.patches * (GROUP - 1) // GROUP > 0


@pytest.mark.parametrize("disable_dropout", [False, True])
def test_grpo_keeps_the_adapters_dropout_unless_told(checkpoint, disable_dropout):
    accel.patch_all(compact=True, strict=True)
    trainer = grpo(checkpoint(), adapters(True, dropout=0.05), disable_dropout=disable_dropout, max_steps=1)
    rollouts, updates = savings_of(trainer, "_generate"), savings_of(trainer, "compute_loss")
    trainer.train()
    assert [bool(saved.shared_tokens) for saved in (*rollouts, *updates)] == [disable_dropout] * 2
    assert fallbacks("compact") == (set() if disable_dropout else {("unsupported", "dropout")})


@with_and_without_adapters
def test_dpo_computes_the_prompt_of_each_pair_once(checkpoint, lora):
    trl, folder = pytest.importorskip("trl"), checkpoint()

    def run():
        torch.manual_seed(0)
        config = trl.DPOConfig(folder, max_steps=2, per_device_train_batch_size=2, save_strategy="no", **COMMON)
        data, peft_config = dataset("chosen", "rejected"), adapters(lora)
        trainer = trl.DPOTrainer(load(folder), args=config, train_dataset=data, peft_config=peft_config)
        return outcome(trainer, "loss", "logps/chosen", "logps/rejected")

    saved = like_stock(run)
    assert not fallbacks("compact")
    assert saved.shared_patches == saved.patches // 2 > 0
    # In two epochs, for the policy and for its reference. The shortest prompt has 35 tokens.
    assert saved.shared_tokens >= 2 * 2 * 4 * 35
    assert saved.padding_tokens


@pytest.mark.parametrize("padding_free", [False, True])
def test_sft_of_a_text_model_computes_a_common_beginning_once(tmp_path, padding_free):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = tiny_inputs.byte_level_processor().tokenizer
    rows = datasets.Dataset.from_list([{"input_ids": [*range(1, 21), *range(30 * n, 33 * n)]} for n in range(1, 5)])

    def run():
        settings = COMMON | {"per_device_train_batch_size": 4, "max_steps": 2, "max_length": None}
        config = trl.SFTConfig(tmp_path, padding_free=padding_free, save_strategy="no", **settings)
        with flash_attn.as_the_implementation(family_models.build("qwen3")) as model:
            return outcome(trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer), "loss")

    saved = like_stock(run)
    assert (saved.shared_tokens, bool(saved.padding_tokens)) == (2 * 3 * 20, not padding_free)
    assert not fallbacks("compact")
