"""TRL's real trainers on a tiny model, for this process and for ranks."""

import os
from pathlib import Path

import torch
from clients.test_trainers import COMMON, load, trainable, turn
from PIL import Image

import accel
from accel._models import tiny_model
from helpers import fallbacks

# Of 256 bytes, the last 40 end an answer. So the answers differ in length.
SAMPLING = {"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1)), "eos_token_id": [*range(216, 256)]}


def mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def new_trainer(folder, kind="GRPO", prompts=8, question="What is it?", without_images=(), peft_config=None, **options):
    """By default a step has two groups of 4, in two micro-batches. The prompts differ only in their pixels."""
    import datasets
    import trl

    images = [[Image.new("RGB", (16, 16), (30 * n, 9, 200))] * (n not in without_images) for n in range(prompts)]
    data = datasets.Dataset.from_list([{"prompt": turn("user", question), "images": each} for each in images])
    settings = COMMON | {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 2, "save_strategy": "no"}
    settings |= {"max_completion_length": 5, "generation_kwargs": SAMPLING}
    config = getattr(trl, f"{kind}Config")(str(Path(folder, "out")), **settings | options)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(load(folder), mean_token, config, data, peft_config=peft_config)


def train(trainer, **options):
    """`steps` has the micro-batches of each optimiser step, and those have each row's answer."""
    steps, prepare, start = {}, trainer._prepare_inputs, trainable(trainer.model)

    def watched(batch):
        inputs = prepare(batch)
        answers = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), inputs["advantages"], strict=True)
        rows = [(*ids[mask].tolist(), round(advantage.item(), 3)) for ids, mask, advantage in answers]
        steps.setdefault(trainer.state.global_step, []).append(rows)
        return inputs

    trainer._prepare_inputs = watched
    trainer.train(**options)
    del trainer._prepare_inputs
    status, logs = accel.status(), [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return {
        "update": trainable(trainer.model) - start,
        "norms": torch.tensor([entry["grad_norm"] for entry in logs]),
        "random state": torch.get_rng_state(),
        "steps": list(steps.values()),
        "fallbacks": fallbacks("compact"),
        "status": status,
    }


def run(folder, patch=None, meddle=lambda trainer: None, **options):
    accel.unpatch_all()
    try:
        if patch:
            accel.patch_all(strict=True, **dict.fromkeys(patch.split(), True))
        trainer = new_trainer(folder, **options)
        meddle(trainer)
        return train(trainer)
    finally:
        accel.unpatch_all()


def on_a_rank(folder, **options):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    return run(folder, ddp_backend="gloo", **options)
