"""TRL's SFT, DPO and GRPO with images, on all the weights and with LoRA."""

import datasets
import peft
import tally
import torch
import trl
from PIL import Image
from trl.kernels import chunked_logprob
from trl.trainer import utils

from accel._models import tiny_model


def dataset(**answers):
    rows = [
        {"prompt": [{"role": "user", "content": "What is it" + "?" * n}]}
        | {"images": [Image.new("RGB", (16 + 8 * n, 16), (60 * n, 9, 200))]}
        | {column: [{"role": "assistant", "content": text + " sky" * n}] for column, text in answers.items()}
        for n in range(4)
    ]
    return datasets.Dataset.from_list(rows)


def mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def sft(**adapters):
    return trl.SFTTrainer("model", trl.SFTConfig(**COMMON), train_dataset=dataset(completion="Blue"), **adapters)


def dpo(**adapters):
    config, pairs = trl.DPOConfig(use_weighting=True, **COMMON), dataset(chosen="Blue", rejected="A green")
    return trl.DPOTrainer("model", args=config, train_dataset=pairs, **adapters)


def grpo(**adapters):
    sampling = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.8}
    sampling["generation_kwargs"] = {"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1))}
    return trl.GRPOTrainer("model", mean_token, trl.GRPOConfig(beta=0.1, **sampling, **COMMON), dataset(), **adapters)


COMMON = tally.ARGUMENTS | {"per_device_train_batch_size": 2}
tally.count_calls(chunked_logprob, "_forward_tile", "TRL's rows", lambda tile, *_, **__: len(tile))
tally.count_calls(utils, "FusedCausalLMOutput", "scored", lambda label_mask, **_: label_mask.sum())
for job in (sft, dpo, grpo):
    torch.manual_seed(0)
    tally.run(job.__name__, job())
    torch.manual_seed(0)
    tally.run(f"{job.__name__} with LoRA", job(peft_config=peft.LoraConfig(target_modules="all-linear")))
