"""Qwen3-VL with random weights and the released head sizes, and a batch with all that can go wrong."""

from typing import Any

import torch
from torch import Tensor

from accel._cli.machine import require

MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe")
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
PAD, _, STOP, START, END, IMAGE, VIDEO = range(256, 256 + len(SPECIAL_TOKENS))  # after the 256 bytes

_TEXT = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
_VISION = {
    "hidden_size": 144,
    "intermediate_size": 96,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
# The first layer is dense, so that the MoE file's own MLP class runs too.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [0]}


def build(model_type: str = "qwen3_vl", text: dict[str, Any] = _TEXT, vision: dict[str, Any] = _VISION) -> Any:
    """Two layers and two vision blocks, in fp32 on the CPU, and the same every time."""
    require(f"transformers.models.{model_type}.modeling_{model_type}")
    transformers = require("transformers")
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    if transformers.__version__.startswith("4."):
        text = text | {"rope_scaling": rope, "rope_theta": 5e6}
    else:
        text = text | {"rope_parameters": rope | {"rope_theta": 5e6}}
    text |= {
        "vocab_size": 272,
        "num_hidden_layers": 2,
        "head_dim": 128,
        "pad_token_id": PAD,
        "eos_token_id": STOP,
    }
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text | (_EXPERTS if model_type.endswith("moe") else {}),
        vision_config=vision | {"depth": 2, "deepstack_visual_indexes": [0], "out_hidden_size": text["hidden_size"]},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        for name, parameter in model.named_parameters():
            if "norm" in name and name.endswith("weight"):
                torch.nn.init.uniform_(parameter, 0.5, 1.5)  # ones would hide a kernel that ignores them
    return model.eval()


def batch(device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """For the default size: two non-square images in one row, and a left-padded video in the other."""
    images = [1, START, *[IMAGE] * 6, END, 2, START, *[IMAGE] * 2, END, 3, 4, 5, 6]
    video = [7, START, *[VIDEO] * 2, END, 8, START, *[VIDEO] * 2, END, 9, 10, 11]
    ids = torch.tensor([images, [PAD] * (len(images) - len(video)) + video])
    generator = torch.Generator().manual_seed(0)
    version = tuple(map(int, require("transformers").__version__.split(".")[:2]))
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "pixel_values": torch.randn(32, 96, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 4, 2]]),
        "pixel_values_videos": torch.randn(16, 96, generator=generator),
        # transformers 5.3 fails on a grid of several frames.
        "video_grid_thw": torch.tensor([[1, 2, 4]] * 2 if version == (5, 3) else [[2, 2, 4]]),
    }
    if version >= (5, 3):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long() + 2 * (ids == VIDEO).long()
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def train(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The loss, the logits and every gradient of one step."""
    real = inputs["attention_mask"].bool()
    # A row's first token would be predicted from padding.
    labels = inputs["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)
    model.train().zero_grad()
    output = model(**inputs, labels=labels)
    output.loss.backward()
    results = {"loss": output.loss.detach(), "logits": output.logits.detach()[real]}
    return results | {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def train_and_generate(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    results = train(model, inputs)
    output = model.eval().generate(
        **inputs,
        min_new_tokens=3,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return results | {"generated tokens": output.sequences, "generated logits": torch.stack(output.logits)}
