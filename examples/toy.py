"""What the example runs on when it is given nothing: the demo's tiny model, and chats about colours."""

import random

from PIL import Image

from accel._models import tiny_inputs, tiny_model

COLOURS = ["red", "green", "blue", "yellow"]


def model_and_processor():
    model = tiny_model.build()
    model.set_attn_implementation("sdpa")
    return model, tiny_inputs.byte_level_processor(model.config.vision_config.patch_size)


def chats(count=24):
    """The same on every rank. Half have text alone, so that the ranks' batches differ in kind."""
    draw = random.Random(0)

    def chat(kind):
        colour = draw.choice(COLOURS)
        image = Image.new("RGB", (draw.randrange(32, 96), draw.randrange(32, 96)), colour)
        subject = {"text": f"A {colour} car. ", "image": image, "video": [image] * 4}[kind]
        question = [{"type": kind, kind: subject}, {"type": "text", "text": "Which colour?"}]
        answer = [{"type": "text", "text": colour}]
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    return [chat(kind) for kind in draw.choices(["text", "image", "video"], [3, 2, 1], k=count)]
