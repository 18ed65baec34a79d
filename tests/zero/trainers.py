"""What each rank does under the real TRL, ms-swift or LLaMA-Factory. `folder` has the checkpoint and the data."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import torch
from zero.jobs import STEPS, Job, as_in_a_new_process, fallbacks

from accel._loss._factors import Factors
from accel._models import tiny_model
from helpers import kernel_calls
from shared_batches import saving

# Plain SGD, since Adam would hide a gradient of the wrong scale.
_COMMON = {"optim": "sgd", "learning_rate": 0.05, "max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"}
_COMMON |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "bf16": False, "report_to": "none"}


def run(trainer, folder, stage, options, **settings):
    output = folder / f"output of {stage} with {options}, {list(settings.values())}"
    settings = _COMMON | settings | {"deepspeed": Job(stage).ds_config(), "output_dir": str(output)}
    caches = dict.fromkeys(["HF_HOME", "MODELSCOPE_CACHE"], str(folder / "cache"))
    with as_in_a_new_process(options), mock.patch.dict(os.environ, caches, HF_HUB_OFFLINE="1"):
        torch.manual_seed(0)
        chunks = mock.patch.object(Factors, "logits", autospec=True, side_effect=Factors.logits)
        with chunks as logits, kernel_calls("cpu") as calls, saving() as saved:
            history = trainer(folder, **settings)
        logs = [{k: v for k, v in entry.items() if "time" not in k} for entry in history if "loss" in entry]
        return SimpleNamespace(logs=logs, calls=calls, chunks=logits.call_count, saved=saved, fallbacks=fallbacks())


def _mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def with_trl(folder, method, lora, **settings):
    import datasets
    import peft
    import trl
    from PIL import Image

    def row(question, images, chosen, rejected):
        answers = {"sft": {"completion": chosen}, "dpo": {"chosen": chosen, "rejected": rejected}}.get(method, {})
        prompt = {"prompt": [{"role": "user", "content": question.removeprefix("<image>")}]}
        answers = {column: [{"role": "assistant", "content": text}] for column, text in answers.items()}
        return prompt | answers | {"images": [Image.open(images[0])]}

    rows = datasets.Dataset.from_list([row(**each) for each in json.loads((folder / "samples.json").read_text())])
    common = {"train_dataset": rows, "peft_config": peft.LoraConfig(target_modules="all-linear") if lora else None}
    if method == "grpo":
        settings |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 3}
        settings["generation_kwargs"] = {"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1))}
        common["reward_funcs"] = _mean_token
    config, kind = (getattr(trl, f"{method.upper()}{part}") for part in ("Config", "Trainer"))
    trainer = kind(str(folder / "model"), args=config(**settings), **common)
    trainer.train()
    return trainer.state.log_history


def with_ms_swift(folder, method, lora, **settings):
    import swift

    from accel.benchmarks.suites.trainers.ms_swift import use_tiny_token_ids

    use_tiny_token_ids()
    settings |= {"model": str(folder / "model"), "model_type": "qwen3_vl", "template": "qwen3_vl", "use_hf": True}
    settings |= {"check_model": False, "add_version": False, "dataloader_num_workers": 0, "ddp_backend": "gloo"}
    settings |= {"torch_dtype": "float32", "fp16": False, "tuner_type": "lora" if lora else "full", "lora_dropout": 0}
    settings |= {"dataset": [str(folder / f"{method}.jsonl")], "report_to": ["none"]}
    if method == "sft":
        return swift.sft_main(swift.SftArguments(**settings))["log_history"]
    return swift.rlhf_main(swift.RLHFArguments(rlhf_type=method, **settings))["log_history"]


def with_llamafactory(folder, method, lora, **settings):
    from llamafactory.train.tuner import run_exp
    from transformers import TrainerCallback

    history, listener = [], TrainerCallback()
    listener.on_log = lambda *_, logs, **__: history.append(dict(logs))
    settings |= {"model_name_or_path": str(folder / "model"), "template": "qwen3_vl_nothink", "do_train": True}
    settings |= {"dataset_dir": str(folder), "dataset": method, "stage": method, "cache_dir": str(folder / "cache")}
    settings |= {"finetuning_type": "lora" if lora else "full"}
    with mock.patch.object(torch.distributed, "destroy_process_group"):  # the next case needs it
        run_exp(settings, [listener])
    return history
