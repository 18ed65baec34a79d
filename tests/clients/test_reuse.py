"""`reuse=True` under the real clients that repeat their work."""

import queue

import pytest
import torch
import transformers
from clients.test_trainers import load
from groups import trl_jobs
from PIL import Image
from reusing import like_stock

import accel
from generation import SPECIAL
from helpers import assert_close, fallbacks, on_demand

GREEDY = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 4, "suppress_tokens": SPECIAL}


def question(text, image=None):
    parts = [{"type": "image", "image": image}] if image else []
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


@pytest.fixture
def photo(tmp_path):
    Image.effect_noise((48, 32), 60).convert("RGB").save(tmp_path / "photo.png")
    return str(tmp_path / "photo.png")


def test_a_pipeline_that_asks_several_questions_about_a_file(checkpoint, photo):
    pipe = transformers.pipeline("image-text-to-text", checkpoint(), device="cpu")

    def program():
        outputs = [pipe(text=[question(text, photo)], generate_kwargs=dict(GREEDY)) for text in ("A?", "B?", "C?")]
        return [output[0]["generated_text"][-1]["content"] for output in outputs]

    totals = like_stock(program)
    assert (totals.images_encoded, totals.encoder_hits) == (1, 2)
    assert totals.token_hits == 2 * len("<user\n<" + "." * 24 + ">")
    assert not fallbacks("reuse")


@pytest.mark.parametrize("stream", [False, True])
def test_the_runner_of_transformers_serve(checkpoint, stream):
    serving = pytest.importorskip("transformers.cli.serving.utils")
    if not hasattr(serving, "GenerateRunner"):
        pytest.skip("this release has no runner apart from its server")
    folder, results = checkpoint(), queue.Queue()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    runner = serving.GenerateRunner(load(folder), processor, lambda _, *sent: results.put(sent))

    def answer(ids):
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        runner.generate(0, inputs, dict(GREEDY), stream)
        tokens, finished = [], []
        while not finished:
            streamed, finished = results.get(timeout=120)
            tokens += streamed
        return tokens or finished[0][1]

    prompt = list(range(20, 40))
    assert like_stock(lambda: answer([*prompt, *answer(prompt), 1])).token_hits == len(prompt) + 3
    assert not fallbacks("reuse")


# transformers encodes a rollout's images outside the forward, and so outside accelerate's autocast.
@pytest.mark.parametrize(("patch", "bf16", "passes"), [("reuse", False, 1), on_demand("reuse compact", True, 2)])
def test_grpo_with_lora_encodes_each_image_once(checkpoint, patch, bf16, passes):
    pytest.importorskip("trl")
    peft, folder = pytest.importorskip("peft"), checkpoint()
    options = {"prompts": 2, "beta": 0.1, "bf16": bf16}

    def run(patch):
        return trl_jobs.run(folder, patch, peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]), **options)

    stock, ours = run(None), run(patch)
    if not bf16:
        assert ours["steps"] == stock["steps"]
        assert_close(ours["update"], stock["update"], 1e-3)
    assert ours["status"].reuse.images_encoded == 2 * passes  # in two epochs
    assert [each for each in ours["status"].fallbacks if each.name == "reuse"] == []


def test_the_advice(checkpoint, photo):
    pipe = transformers.pipeline("image-text-to-text", checkpoint(), device="cpu")
    said = []
    for options, texts in [({}, ["A", "B", "C"]), ({}, ["A"] * 3), ({"reuse": True}, ["A"] * 3)]:
        accel.patch_all(**options)
        accel.reset_status()
        for text in texts:
            pipe(text=[question(text * 200)], generate_kwargs=dict(GREEDY))
        said.append("reuse=True" in accel.status().advice)
    assert said == [False, True, False]
