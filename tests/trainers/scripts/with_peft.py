"""transformers' Trainer with LoRA, on a padded batch with images and a video."""

import peft
import tally
import torch
import transformers

from accel._models import tiny_model


def collate(samples):
    batch = tiny_model.batch()
    return batch | {"labels": batch["input_ids"].masked_fill(torch.arange(18) < 15 + samples[0] % 3, -100)}


def trainer(**adapters):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained("model")
    return transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(**adapters)),
        transformers.TrainingArguments(per_device_train_batch_size=1, gradient_checkpointing=True, **tally.ARGUMENTS),
        data_collator=collate,
        train_dataset=list(range(3)),
    )


def labels(trainer, model, inputs, *args, **kwargs):
    return (inputs["labels"][:, 1:] != -100).sum()


tally.count_calls(transformers.Trainer, "training_step", "scored", labels)
tally.run("all-linear", trainer(target_modules="all-linear"))
tally.run("adapted head", trainer(target_modules=["q_proj", "v_proj", "lm_head"]))
tally.run("saved head", trainer(target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]))
