"""transformers' Trainer, with PEFT's LoRA on every linear layer."""

from functools import partial
from typing import Any

from accel._support._runtime import require
from accel.benchmarks.suites.trainers._workload import Sample, Workload

PACKAGE = "peft"


def _collate(processor: Any, samples: list[Sample]) -> Any:
    chats = [
        [
            {"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        for image, question, answer, _ in samples
    ]
    batch = processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors="pt", padding=True)
    turns = (batch["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<|im_start|>")).cumsum(1)
    batch["labels"] = batch["input_ids"].masked_fill((turns < 2) | (batch["attention_mask"] == 0), -100)
    return batch


def lora(workload: Workload) -> list[float]:
    transformers, peft = require("transformers"), require("peft")
    model = transformers.AutoModelForImageTextToText.from_pretrained(workload.checkpoint)
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")),
        transformers.TrainingArguments(remove_unused_columns=False, **workload.arguments()),
        data_collator=partial(_collate, transformers.AutoProcessor.from_pretrained(workload.checkpoint)),
        train_dataset=workload.samples,
    )
    return workload.train(trainer)


JOBS = {"Trainer with LoRA": lora}
