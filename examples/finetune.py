"""Fine-tune Qwen3-VL with FSDP2, on packed batches of text, images and video.

Start this script with torchrun. Without options, it trains a tiny random model on generated chats.

torchrun --nproc-per-node 2 examples/finetune.py
torchrun --nproc-per-node 8 examples/finetune.py --model Qwen3-VL-8B-Instruct --data chats.jsonl --budget 16384
"""

import argparse
import os
import re
import sys
from pathlib import Path

import records
import torch
import toy
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor

import accel
from accel.batching import Collator, TokenBudgetSampler
from accel.parallel import share_vision


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", help="Fine-tune this checkpoint, from a folder or the Hub (default: a tiny random model).")
    add(
        "--data",
        type=Path,
        help='Train on this file, where each line is a JSON object with "messages" (default: generated chats).',
    )
    add("--output", type=Path, help="Save the trained model in this new folder (default: do not save it).")
    add("--budget", type=int, default=1024, help="Fill each batch of a rank up to this many tokens (default: 1024).")
    add("--epochs", type=int, default=3, help="Train for this many passes over the data (default: 3).")
    add("--learning-rate", type=float, help="Use this learning rate (default: 1e-5, or 1e-3 for the tiny model).")
    add(
        "--share",
        type=int,
        default=1,
        help="Give each batch to this many ranks, which split its images and videos between them (default: 1).",
    )
    options = parser.parse_args(arguments)
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun, as in `torchrun --nproc-per-node 2 examples/finetune.py`")
    if options.share < 1 or int(os.environ["WORLD_SIZE"]) % options.share:
        parser.error(f"--share must divide the number of ranks, which is {os.environ['WORLD_SIZE']}")
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists already. Choose a new folder for --output")
    return options


class Chats(Dataset):
    def __init__(self, chats, processor):
        self.places, self.chats, self.processor = list(chats), list(chats.values()), processor

    def __len__(self):
        return len(self.chats)

    def __getitem__(self, index):
        chat = self.chats[index]
        return self.processor.apply_chat_template(**chat, tokenize=True, return_dict=True, return_tensors="pt")

    def sizes(self, collate):
        """The tokens and the patches of each. For a large set, work them out once and store them."""
        for index, place in enumerate(self.places):
            try:
                sample = collate([self[index]])
            except Exception as error:  # the readers of images and video raise all kinds
                raise records.BadData(f"{place}: {type(error).__name__}: {error}") from error
            patches = sum(len(sample.get(name, ())) for name in ("pixel_values", "pixel_values_videos"))
            yield sample["input_ids"].shape[1], patches


def load(options):
    if options.data:
        chats = records.read(options.data)
    else:
        chats = {f"chat {number}": {"conversation": chat} for number, chat in enumerate(toy.chats(), 1)}
    if options.model:
        model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        processor = AutoProcessor.from_pretrained(options.model)
    else:
        model, processor = toy.model_and_processor()
    return model.train(), processor, Chats(chats, processor)


def new_sampler(chats, collate, budget, config, **place):
    lengths, patches = zip(*chats.sizes(collate), strict=True)
    try:
        return TokenBudgetSampler(lengths, budget, patches=patches, config=config, **place)
    except ValueError as error:  # it knows a sample only by its index
        raise records.BadData(re.sub(r"sample (\d+)", lambda found: chats.places[int(found[1])], str(error))) from None


def shard(model, device):
    precision = MixedPrecisionPolicy() if device.type == "cpu" else MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for unit in [*model.model.visual.blocks, *model.model.language_model.layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=precision)


def train(options, device):
    """Returns the loss of each step."""
    accel.patch_all(mixed_batches=True, fused_loss=True)
    model, processor, chats = load(options)
    shard(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate or (1e-5 if options.model else 1e-3))

    # The ranks of a group get the same batches. Each runs all the text, which sequence parallelism would split too.
    group, groups = distributed.new_subgroups(options.share)
    place = {"ranks": len(groups), "rank": distributed.get_rank() // options.share}
    collate = Collator(model.config, processor)
    sampler = new_sampler(chats, collate, options.budget, model.config, **place)
    loader = DataLoader(chats, batch_sampler=sampler, collate_fn=collate)

    losses = []
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            losses.append(backward(model, batch, group, device))
            optimizer.step()
            optimizer.zero_grad()
            if distributed.get_rank() == 0:
                print(f"epoch {epoch + 1}, step {len(losses)}: loss {losses[-1]:.3f}", flush=True)
    if options.output:
        save(model, processor, options.output)
    return losses


def backward(model, batch, group, device):
    """Of the mean loss over the labelled tokens of all ranks, which it returns."""
    labelled = (batch["labels"] != -100).sum().to(device)
    with share_vision(model, batch, group) as mine:
        inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in mine.items()}
        total = model(**inputs).loss * labelled
    sums = torch.stack([total.detach(), labelled.float()])
    distributed.all_reduce(sums)
    (total * distributed.get_world_size() / sums[1]).backward()  # FSDP2 takes the mean over ranks
    return (sums[0] / sums[1]).item()


def save(model, processor, folder):
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if distributed.get_rank() == 0:
        model.save_pretrained(folder, state_dict=weights)
        processor.save_pretrained(folder)


def main():
    options = parse()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        train(options, device)
    except records.BadData as error:  # every rank reads all the data, so all stop here
        sys.exit(f"error: {error}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
