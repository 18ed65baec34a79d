"""TRL's SFT, DPO and GRPO, each training all the weights."""

from typing import Any

from accel._models import tiny_model
from accel._support._runtime import require
from accel.benchmarks.suites.trainers._workload import NEW_TOKENS, ROWS, Workload, mean_token

PACKAGE = "trl"


def _dataset(workload: Workload, **answers: str) -> Any:
    """`answers` has the field of the samples for each column."""
    rows = [
        {"prompt": [{"role": "user", "content": sample.question}], "images": [require("PIL.Image").open(sample.image)]}
        | {column: [{"role": "assistant", "content": getattr(sample, field)}] for column, field in answers.items()}
        for sample in workload.samples
    ]
    return require("datasets").Dataset.from_list(rows)


def sft(workload: Workload) -> list[float]:
    trl, dataset = require("trl"), _dataset(workload, completion="chosen")
    config = trl.SFTConfig(**workload.arguments())
    return workload.train(trl.SFTTrainer(workload.checkpoint, args=config, train_dataset=dataset))


def dpo(workload: Workload) -> list[float]:
    trl, dataset = require("trl"), _dataset(workload, chosen="chosen", rejected="rejected")
    config = trl.DPOConfig(**workload.arguments(pairs=True))
    return workload.train(trl.DPOTrainer(workload.checkpoint, args=config, train_dataset=dataset))


def grpo(workload: Workload) -> list[float]:
    """A step includes its rollout. Its loss is about zero, so the norm of the gradient is compared."""
    trl, no_special_tokens = require("trl"), {"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1))}
    config = trl.GRPOConfig(
        num_generations=ROWS,
        max_completion_length=NEW_TOKENS,
        generation_kwargs=no_special_tokens,
        **workload.arguments(),
    )
    trainer = trl.GRPOTrainer(workload.checkpoint, mean_token, args=config, train_dataset=_dataset(workload))
    return workload.train(trainer, "grad_norm")


JOBS = {"TRL SFT": sft, "TRL DPO": dpo, "TRL GRPO": grpo}
