"""Qwen3-VL with random weights and the released head sizes, and a batch with all that can go wrong."""

from typing import Any

import torch
from torch import Tensor

from accel._models._building import new_model, token_types, transformers_release
from accel._models._families import BY_TYPE
from accel._models._released import RELEASED, Description, resized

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
_VISION = {"hidden_size": 144, "intermediate_size": 96, "num_heads": 2, "patch_size": 4, "out_hidden_size": 128}
# The first layer is dense, so that the MoE file's own MLP class runs too.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [0]}


def describe(model_type: str = "qwen3_vl", *, real_widths: bool = False, layers: int = 2) -> Description:
    cut = resized(RELEASED["Qwen3-VL-2B"], layers=layers, blocks=2, vocab=VIDEO + 1)
    cut["text_config"] |= {"pad_token_id": PAD, "eos_token_id": STOP, "tie_word_embeddings": False}
    if not real_widths:
        cut["text_config"]["max_position_embeddings"] = 4096
        cut["text_config"] |= _TEXT
        if BY_TYPE[model_type].moe:
            cut["text_config"] |= _EXPERTS
        cut["vision_config"] |= _VISION | {"num_position_embeddings": 16}
    return cut | {"model_type": model_type, "tie_word_embeddings": False}


def build(model_type: str = "qwen3_vl", *, real_widths: bool = False, layers: int = 2) -> Any:
    """In fp32 on the CPU, and the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = new_model(describe(model_type, real_widths=real_widths, layers=layers), attn_implementation="eager")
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
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "pixel_values": torch.randn(32, 96, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 4, 2]]),
        "pixel_values_videos": torch.randn(16, 96, generator=generator),
        # transformers 5.3 fails on a grid of several frames.
        "video_grid_thw": torch.tensor([[1, 2, 4]] * 2 if transformers_release() == (5, 3) else [[2, 2, 4]]),
        **token_types(ids, IMAGE, VIDEO),
    }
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
