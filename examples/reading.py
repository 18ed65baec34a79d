"""A task that a tiny model learns in seconds: to read out the digits that the colours of an image stand for."""

import random
import sys
from itertools import product

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

import accel
from accel._models import tiny_inputs
from accel._models.tiny_model import END, IMAGE, PAD, START, STOP, VIDEO

PROMPT = "<|vision_start|><|image_pad|><|vision_end|>Read:"
FRAME = "The code reads {}{}-{}{}-{}{}-{}{}.<|im_end|>"
ANSWER_LENGTH = 28  # tokens, of which 8 depend on the image
COLOURS = list(product((0, 255), (0, 128, 255), (0, 255)))[:10]
PATCH = 4  # pixels; a digit is a square of 2 by 2 patches, and so one token

processor = tiny_inputs.byte_level_processor(PATCH)
GOAL = 2.5  # tokens a round


def codes(count, draw):
    """For training. They are all different from those that are held out."""
    held = set(held_out(1000))
    return [code for code in (f"{draw.randrange(10**8):08}" for _ in range(2 * count)) if code not in held][:count]


def held_out(count=16):
    return [f"{number:08}" for number in random.Random("held out").sample(range(10**8), 1000)[:count]]


def image(code):
    squares = Image.new("RGB", (4, 2))
    squares.putdata([COLOURS[int(digit)] for digit in code])
    return squares.resize((8 * PATCH, 4 * PATCH), Image.Resampling.NEAREST)


def questions(codes):
    """The inputs of `generate`."""
    return processor(text=[PROMPT] * len(codes), images=list(map(image, codes)), return_tensors="pt")


def answers(codes):
    return processor.tokenizer([FRAME.format(*code) for code in codes], return_tensors="pt").input_ids


def lessons(steps, rows=16, seed=0):
    """Batches of questions and their answers, with labels on the answers."""
    every = codes(steps * rows, random.Random(seed))
    for start in range(0, len(every), rows):
        part = every[start : start + rows]
        texts = [PROMPT + FRAME.format(*code) for code in part]
        batch = processor(text=texts, images=list(map(image, part)), return_tensors="pt")
        batch["labels"] = batch.input_ids.clone()
        batch["labels"][:, :-ANSWER_LENGTH] = -100
        yield batch


def new_model(model_type="qwen3_vl", **text):
    """With random weights. `model_type` may also be "qwen3_5", and `text` changes the text model's config."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "initializer_range": 0.06}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "rope_parameters": rope}
    sizes |= {"vocab_size": VIDEO + 1, "pad_token_id": PAD, "eos_token_id": STOP}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
    vision |= {"patch_size": PATCH, "num_position_embeddings": 16, "initializer_range": 0.1}
    if model_type == "qwen3_5":
        rope["partial_rotary_factor"] = 1.0
        sizes["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
        sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    else:
        vision["deepstack_visual_indexes"] = [0]
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    config = AutoConfig.for_model(
        model_type, text_config=sizes | text, vision_config=vision, tie_word_embeddings=False, **ids
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config)


def fit(parameters, loss_of, steps, learning_rate=4e-3, **options):
    """`loss_of` gets each batch of `lessons(steps, **options)`."""
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1, 4 - 4 * step / steps))
    for step, batch in enumerate(lessons(steps, **options), 1):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.4f}", flush=True)


def teach(model, steps=300):
    accel.patch_all()
    fit(model.train().parameters(), lambda batch: model(**batch).loss, steps)
    return model.eval()


def read(model, codes, **options):
    """The model's answers. `options` go to `generate`."""
    inputs = questions(codes)
    sequences = model.generate(**inputs, max_new_tokens=ANSWER_LENGTH, do_sample=False, **options)
    return sequences[:, inputs.input_ids.shape[1] :]


def report(model, most, **drafting):
    """Reads held-out images with a drafter. Exits unless that gives plain decoding's answers, at over GOAL a round."""
    codes = held_out(32)
    plain = read(model, codes)
    accel.reset_status()
    drafted = read(model, codes, **drafting)
    totals = accel.status().speculation
    print(f"The answer for the first held-out image is: {processor.decode(drafted[0])}")
    print(f"{int((drafted == answers(codes)).all(1).sum())} of {len(codes)} held-out images were read correctly.")
    print(f"Speculative decoding produced {totals.tokens_per_round:.2f} tokens a round. The maximum is {most}.")
    if not torch.equal(drafted, plain):
        sys.exit("Speculative decoding gave different answers from plain decoding.")
    if not totals.tokens_per_round > GOAL:
        sys.exit(f"Too few draft tokens were accepted: this example expects more than {GOAL} tokens a round.")
