"""Teach a tiny Qwen3.5 to read, train an MTP head for it, save and load the two, and decode with `use_mtp=True`.

python examples/mtp.py
"""

import tempfile

import reading
from transformers import AutoModelForImageTextToText

import accel


def train_head(model, steps=200):
    accel.speculation.train_mtp(model.train(), depths=3, alone=True, new=True)
    reading.fit(model.mtp.parameters(), lambda batch: model(**batch).loss, steps, seed=1)


def main():
    accel.patch_all()
    print("Training a tiny model to read digits from images")
    model = reading.teach(reading.new_model("qwen3_5"))
    print("Training the multi-token prediction (MTP) head")
    train_head(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoModelForImageTextToText.from_pretrained(folder)

        reading.report(model, 4, use_mtp=True)


if __name__ == "__main__":
    main()
