"""Teach a tiny Qwen3.5 to read, train an MTP head for it, save and load the two, and decode with `use_mtp=True`.

python examples/mtp.py
"""

import sys
import tempfile

import reading
import torch
from transformers import AutoModelForImageTextToText

import accel

GOAL = 2.5  # tokens in a round


def train_head(model, steps=200):
    accel.speculation.train_mtp(model.train(), depths=3, alone=True, new=True)
    reading.fit(model.mtp.parameters(), lambda batch: model(**batch).loss, steps, seed=1)


def main():
    accel.patch_all()
    print("Teaching the model to read")
    model = reading.teach(reading.new_model("qwen3_5"))
    print("Training the head")
    train_head(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoModelForImageTextToText.from_pretrained(folder)

        codes = reading.held_out(32)
        plain = reading.read(model, codes)
        accel.reset_status()
        drafted = reading.read(model, codes, use_mtp=True)
    totals = accel.status().speculation
    print(reading.processor.decode(drafted[0]))
    print(f"{int((drafted == reading.answers(codes)).all(1).sum())} of {len(codes)} held-out images were read right.")
    print(f"{totals.tokens_per_round:.2f} tokens a round, of at most 4.")
    if not torch.equal(drafted, plain):
        sys.exit("The answers differ from those of plain decoding.")
    if not totals.tokens_per_round > GOAL:
        sys.exit(f"That is not over {GOAL}.")


if __name__ == "__main__":
    main()
