"""The model to measure: its description, a copy with made-up weights, and a batch for it."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import accel
from accel._api._machine import dtype_name
from accel._models._building import new_model, token_types
from accel._models._released import MODEL_TYPES, RELEASED, Description, resized
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks import peers
from accel.benchmarks.lora import Lora
from accel.benchmarks.model_config import checked
from accel.benchmarks.result_file import read_json


def describe(name: str) -> Description:
    """By a released model's name, in any of its usual spellings, or by a folder or a config.json."""
    path = Path(name).expanduser()
    if not path.exists():
        short = name.strip().lower().removeprefix("qwen/").removeprefix("qwen3-vl-")
        for released, description in RELEASED.items():
            if short.removesuffix("-instruct").removesuffix("-thinking") == released.lower().removeprefix("qwen3-vl-"):
                return description
        raise Unavailable(f"{name!r} is no file, folder or released model. Choose from {', '.join(RELEASED)}")
    file = path / "config.json" if path.is_dir() else path
    content = read_json(file)
    if not isinstance(content, dict) or content.get("model_type") not in MODEL_TYPES:
        raise Unavailable(f"{file} is not the config of a {' or '.join(MODEL_TYPES)} model")
    try:
        content = checked(content)
    except ValueError as error:
        raise Unavailable(f"{file} cannot be used: {error}") from error
    content.pop("quantization_config", None)  # the weights are made up, in the dtype asked for
    return content


def import_transformers() -> None:
    require("transformers.modeling_utils")


@dataclass(frozen=True)
class Subject:
    label: str
    config_json: str  # a string, to be hashable
    tokens: int
    dtype: torch.dtype

    @classmethod
    def of(cls, label: str, description: Description, tokens: int, dtype: torch.dtype) -> "Subject":
        return cls(label, json.dumps(description), tokens, dtype)

    @property
    def description(self) -> Description:
        return dict(json.loads(self.config_json))

    def with_depth(self, layers: int, blocks: int) -> "Subject":
        """And without DeepStack, whose levels would come and go with the depth."""
        description = resized(self.description, layers=layers, blocks=blocks)
        description["vision_config"]["deepstack_visual_indexes"] = []
        return Subject.of(self.label, description, self.tokens, self.dtype)

    @property
    def grids(self) -> list[list[int]]:
        """Square images of up to 32 x 32 patches, which make up to a quarter of the tokens."""
        merge = self.description["vision_config"]["spatial_merge_size"]
        side = min(32 // merge, int((self.tokens / 4) ** 0.5))
        return [[1, side * merge, side * merge]] * (self.tokens // 4 // side**2)

    @property
    def size(self) -> str:
        text, vision, grids = self.description["text_config"], self.description["vision_config"], self.grids
        return (
            f"{self.label}, {text['num_hidden_layers']}+{vision['depth']} layers (text+vision), "
            f"vocabulary {text['vocab_size']}; {self.tokens} tokens with {len(grids)} x {grids[0][1] ** 2} patches; "
            f"{dtype_name(self.dtype)}"
        )

    @property
    def cache_bytes_per_token(self) -> int:
        text = self.description["text_config"]
        heads = 2 * text["num_hidden_layers"] * text["num_key_value_heads"]
        return int(heads * text.get("head_dim", 128) * self.dtype.itemsize)

    def patch_for(self, contender: str) -> None:
        model_type = self.description["model_type"]
        if contender.startswith("accel"):
            skip = ["decode_graph"] if contender == "accel-no-graph" else []
            compact = contender == "accel-compact"
            accel.patch_all(fused_loss=compact or contender == "accel-fused", compact=compact, skip=skip)
        elif contender.startswith("liger"):
            peers.patch_with_liger(model_type, tuned=contender == "liger-tuned")
        elif contender == "verl":
            peers.patch_with_verl(model_type)

    def build(self, contender: str, device: torch.device) -> Any:
        """Patches the whole process for `contender`. The weights are allocated and not touched."""
        import_transformers()  # which fails on the meta device in torch 2.7
        self.patch_for(contender)
        with torch.device("meta"):
            model = new_model(self.description, dtype=torch.float32 if contender == "stock-fp32" else self.dtype)
        model.to_empty(device=device).tie_weights()
        for frequencies in model.buffers():
            frequencies.copy_(torch.logspace(0, -4, frequencies.numel()).view_as(frequencies))
        return model

    def varied(self, step: int) -> tuple[int, list[list[int]]]:
        """The tokens and grids of a step in a run whose text and first image keep changing in length."""
        merge, (first, *others) = self.description["vision_config"]["spatial_merge_size"], self.grids
        width = first[2] - merge * (step % (first[2] // merge))
        return self.tokens - step % (self.tokens // 8), [[1, first[1], width], *others]

    def batch(self, config: Any, device: torch.device, step: int = 0) -> dict[str, Tensor]:
        """One sequence: the images, then text."""
        vision, generator = config.vision_config, torch.Generator().manual_seed(0)
        tokens, grids = self.varied(step)
        patches, start = [height * width for _, height, width in grids], []
        for count in patches:
            image = [config.image_token_id] * (count // vision.spatial_merge_size**2)
            start += [config.vision_start_token_id, *image, config.vision_end_token_id]
        first_special = min(config.vision_start_token_id, config.image_token_id, config.video_token_id)
        ids = torch.randint(first_special, (1, tokens), generator=generator)
        ids[0, : len(start)] = torch.tensor(start)
        pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "pixel_values": torch.randn(sum(patches), pixels, generator=generator),
            "image_grid_thw": torch.tensor(grids),
            **token_types(ids, config.image_token_id, config.video_token_id),
        }
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def row_lengths(self, rows: int) -> list[int]:
        """From all the tokens down to about three quarters of them."""
        return [self.tokens - self.tokens // 4 * row // rows for row in range(rows)]

    def padded_batch(self, config: Any, device: torch.device, rows: int) -> dict[str, Tensor]:
        """Rows of `batch` that have lost the end of their text, and are padded on the left."""
        inputs = {}
        for name, tensor in self.batch(config, device).items():
            if name in ("pixel_values", "image_grid_thw"):
                inputs[name] = tensor.repeat(rows, 1)
            else:
                inputs[name] = torch.cat([pad(tensor[:, :n], (self.tokens - n, 0)) for n in self.row_lengths(rows)])
        return inputs


def forward_with_loss(model: Any, batch: dict[str, Tensor], contender: str) -> Tensor:
    """With the last quarter of the tokens labelled."""
    labels = batch["input_ids"].clone()
    labels[:, : -(labels.shape[1] // 4)] = -100
    options = peers.LIGER_TUNED if contender == "liger-tuned" else {}
    loss: Tensor = model(**batch, labels=labels, use_cache=False, **options).loss
    return loss


def train_step(model: Any, batch: dict[str, Tensor], contender: str, lora: Lora | None = None) -> Tensor:
    with lora.autocast(model) if lora else contextlib.nullcontext():
        loss = forward_with_loss(model, batch, contender)
    loss.backward()
    return loss


def always_token_one(scores: Tensor) -> Tensor:
    """Steers generation, so that every contender decodes the same text and none stops early."""
    forced = torch.zeros_like(scores)
    forced[:, 1] = 1
    return forced


@torch.no_grad()
def fill(model: nn.Module) -> None:
    """The same weights in every process, at the speed of memory: one random block, repeated."""
    device = next(model.parameters()).device
    block = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).to(device)
    for index, (name, parameter) in enumerate(sorted(model.named_parameters())):
        values = block.roll(index * 7919) + ("norm" in name and name.endswith("weight"))
        flat, whole = parameter.view(-1), parameter.numel() // len(block) * len(block)
        flat[:whole].view(-1, len(block)).copy_(values)
        flat[whole:].copy_(values[: len(flat) - whole])
