"""The recipe for qwen-vl-finetune. QWEN3_VL_CHECKOUT names a checkout of QwenLM/Qwen3-VL."""

import json
import os
import shlex
import sys

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from accel._models import tiny_inputs, tiny_model
from accel._models._building import new_model
from documented_runs import SCRIPTS, assert_same_logs, stock_and_patched

# The scripts have the released ids in their code.
IDS = {"assistant": 77091, "<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}
IDS |= {"<|vision_start|>": 151652, "<|vision_end|>": 151653, "<|image_pad|>": 151655, "<|video_pad|>": 151656}
VOCAB_SIZE = max(IDS.values()) + 1


def save_checkpoint(folder):
    description = tiny_model.describe()
    description["text_config"] |= {"vocab_size": VOCAB_SIZE, "pad_token_id": None, "eos_token_id": IDS["<|im_end|>"]}
    description |= {f"{kind}_token_id": IDS[f"<|{kind}_pad|>"] for kind in ("image", "video")}
    description |= {f"vision_{edge}_token_id": IDS[f"<|vision_{edge}|>"] for edge in ("start", "end")}
    torch.manual_seed(0)
    new_model(description).save_pretrained(folder)

    tokens = {number: f"<{number}>" for number in range(VOCAB_SIZE)}
    tokens |= dict(enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())))
    tokens |= {number: token for token, number in IDS.items()}
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in tokens.items()}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    processor = tiny_inputs.byte_level_processor(patch_size=4)
    processor.tokenizer = transformers.Qwen2TokenizerFast(
        str(folder / "vocab.json"), str(folder / "merges.txt"), additional_special_tokens=list(IDS)
    )
    processor.save_pretrained(folder)


def save_samples(folder):
    samples = []
    for n in range(4):
        Image.new("RGB", (16 + 8 * n, 16), (60 * n, 9, 200)).save(folder / f"{n}.png")
        turns = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "Blue" + " sky" * n}]
        samples.append({"image": f"{n}.png", "conversations": turns})
    (folder / "samples.json").write_text(json.dumps(samples))


@pytest.mark.on_demand
@pytest.mark.skipif("QWEN3_VL_CHECKOUT" not in os.environ, reason="QWEN3_VL_CHECKOUT is not set")
def test_the_recipe(tmp_path):
    save_checkpoint(tmp_path / "qwen3-vl")
    save_samples(tmp_path)
    (tmp_path / "scripts").mkdir()
    launch = shlex.join([sys.executable, str(SCRIPTS / "with_qwen_scripts.py")])
    (tmp_path / "scripts/sft_qwen3_4b.sh").write_text(f"#!/bin/bash\n{launch}\n")
    stock, patched, status = stock_and_patched("qwen-scripts.md", tmp_path, GLOO_SOCKET_IFNAME="lo")
    print({job: found["counts"] for job, found in patched.items()}, status["fallbacks"])
    assert list(patched) == ["padded", "LoRA", "flattened"]
    for job, found in patched.items():
        assert_same_logs(found["logs"], stock[job]["logs"])
        counts = found["counts"]
        assert counts["accel's rows"] == counts["scored"]
        assert {"rms_norm", "add_layer_norm", "cross_entropy"} <= counts.keys()
        assert ("tokens saved" in counts) == ("norm_rotary_qk" in counts) == (job != "flattened")
