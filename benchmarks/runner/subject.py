"""The model to measure: its description, a copy with made-up weights, its batches and its training step."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from accel import flops
from accel._api._machine import dtype_name
from accel._models._building import new_config, token_types
from accel._models._released import MODEL_TYPES, RELEASED, Description, has_experts, resized
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner.buildable import as_built
from accel.benchmarks.runner.implementation import Implementation
from accel.benchmarks.runner.result_file import read_json
from accel.flops._config import SIZES, get
from accel.flops._count import head_dim

Batch = dict[str, Tensor]
USUAL_DROPOUT = 0.05  # of LoRA
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
# What the suites read beyond what `flops.count` does, or need to be above 0.
_TEXT = ["num_hidden_layers", "num_key_value_heads"]
_DENSE, _EXPERTS = ["intermediate_size"], ["moe_intermediate_size", "num_experts_per_tok"]
_VISION = ["depth", "num_heads", "intermediate_size"]
SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def describe(name: str) -> Description:
    """By a released model's name, in any of its usual spellings, or by a folder or a config.json."""
    path = Path(name).expanduser()
    if not path.exists():
        short = name.strip().lower().removeprefix("qwen/").removeprefix("qwen3-vl-")
        for released, description in RELEASED.items():
            if short.removesuffix("-instruct").removesuffix("-thinking") == released.lower().removeprefix("qwen3-vl-"):
                return description
        raise Unavailable(
            f"{name!r} is not a file, a folder or the name of a released model. Choose from {', '.join(RELEASED)}"
        )
    file = path / "config.json" if path.is_dir() else path
    content = read_json(file)
    if not isinstance(content, dict) or content.get("model_type") not in MODEL_TYPES:
        raise Unavailable(f"{file} is not the config of a {' or '.join(MODEL_TYPES)} model")
    content.pop("quantization_config", None)  # the weights are made up, in the dtype asked for
    with _naming(file):
        return _checked(content)


def buildable(name: str, description: Description) -> Description:
    """What `describe(name)` gave, once it has been cut to size. The released ones need no trial."""
    path = Path(name).expanduser()
    if not (path.exists() and find_spec("transformers")):  # the workers say what is not installed
        return description
    import_transformers()
    with _naming(path / "config.json" if path.is_dir() else path):
        return as_built(description)


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Unavailable(f"{file} cannot be used: {error}") from error


def _checked(config: Description) -> Description:
    """With each size as an integer. Raises ValueError for sizes that no model can have, before a worker has started."""
    flops.count(config, [1])
    text = _sizes(config["text_config"], _TEXT + (_EXPERTS if has_experts(config) else _DENSE))
    vision = _sizes(config["vision_config"], _VISION)
    for part, whole, divisor in [
        (text, "num_attention_heads", "num_key_value_heads"),
        (vision, "hidden_size", "num_heads"),
    ]:
        if part[whole] % part[divisor]:
            raise ValueError(f"the config's {whole}, {part[whole]}, is not a multiple of {divisor}, {part[divisor]}")
    config = config | {"text_config": text, "vision_config": vision}
    _check_the_parts_fit(config)
    return config


def _check_the_parts_fit(config: Description) -> None:
    text, vision = config["text_config"], config["vision_config"]
    for name in ("num_experts", "num_local_experts"):
        if text.get(name) and not has_experts(config):
            raise ValueError(f"the config sets {name}, but its model_type has no experts")
    if text.get("head_dim") == 0 or head_dim(text) % 2:
        raise ValueError("the config's head_dim must be even, and cannot be 0")
    if vision["hidden_size"] // vision["num_heads"] % 4:  # each of two axes rotates pairs
        raise ValueError("in the vision config, hidden_size divided by num_heads must be a multiple of 4")
    if vision["out_hidden_size"] != text["hidden_size"]:
        raise ValueError(f"out_hidden_size must equal the hidden_size of the text model, {text['hidden_size']}")
    levels = vision["deepstack_visual_indexes"]
    if len(set(levels) & set(range(vision["depth"]))) < len(levels) or len(levels) > text["num_hidden_layers"]:
        raise ValueError(
            f"deepstack_visual_indexes must be different numbers below the vision encoder's depth, {vision['depth']}, "
            f"and there can be at most one for each of the {text['num_hidden_layers']} text layers"
        )


def _sizes(part: Description, needed: list[str]) -> Description:
    for name in needed:
        if not get(part, name):
            raise ValueError(f"the config's {name} cannot be 0")
    return part | {name: get(part, name, None) for name in SIZES if name in part}


def import_transformers() -> None:
    require("transformers.modeling_utils")


def import_offline() -> None:
    """For a suite that runs a trainer, which would report to the hub."""
    os.environ.update(OFFLINE)  # which the hub's client reads as it is imported
    import_transformers()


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

    @property
    def text_config(self) -> Description:
        return dict(self.description["text_config"])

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
        return self.size_with(f"{self.tokens} tokens with {len(self.grids)} x {self.grids[0][1] ** 2} patches")

    def size_with(self, inputs: str) -> str:
        text = self.text_config
        layers = f"{text['num_hidden_layers']}+{self.description['vision_config']['depth']} layers (text+vision)"
        return f"{self.label}, {layers}, vocabulary {text['vocab_size']}; {inputs}; {dtype_name(self.dtype)}"

    @property
    def cache_bytes_per_token(self) -> int:
        text = self.text_config
        heads = 2 * text["num_hidden_layers"] * text["num_key_value_heads"]
        return int(heads * text.get("head_dim", 128) * self.dtype.itemsize)

    def on_meta(self, implementation: Implementation) -> Any:
        """The model without storage. Patches the whole process for `implementation`."""
        import_transformers()  # which fails on the meta device in torch 2.7
        implementation.patch_process(self.description["model_type"])
        auto_model, config = self._class_and_config()
        config.update(implementation.config)
        with torch.device("meta"):
            return auto_model.from_config(config, dtype=implementation.dtype or self.dtype)

    def _class_and_config(self) -> tuple[Any, Any]:
        return require("transformers").AutoModelForImageTextToText, new_config(self.description)

    def build(self, implementation: Implementation, device: torch.device) -> Any:
        """The weights are allocated and not touched."""
        model = self.on_meta(implementation)
        model.to_empty(device=device).tie_weights()
        for frequencies in model.buffers():
            frequencies.copy_(torch.logspace(0, -4, frequencies.numel()).view_as(frequencies))
        for module in model.modules():
            if "original_inv_freq" in vars(module):  # no buffer in transformers 4, so it is still without storage
                module.original_inv_freq = module.inv_freq
        return model

    def varied(self, step: int) -> tuple[int, list[list[int]]]:
        """The tokens and grids of a step in a run whose text and first image keep changing in length."""
        merge, (first, *others) = self.description["vision_config"]["spatial_merge_size"], self.grids
        width = first[2] - merge * (step % (first[2] // merge))
        return self.tokens - step % (self.tokens // 8), [[1, first[1], width], *others]

    def batch(self, config: Any, device: torch.device, step: int = 0) -> Batch:
        """One sequence: the images, then text."""
        inputs = padded([new_sample(config, *self.varied(step), torch.Generator().manual_seed(0))], config)
        return {name: tensor.to(device) for name, tensor in inputs.items() if name != "labels"}

    def row_lengths(self, rows: int) -> list[int]:
        """From all the tokens down to about three quarters of them."""
        return [self.tokens - self.tokens // 4 * row // rows for row in range(rows)]

    def padded_batch(self, config: Any, device: torch.device, rows: int) -> Batch:
        """Rows of `batch` that have lost the end of their text, and are padded on the left."""
        inputs = {}
        for name, tensor in self.batch(config, device).items():
            if name in ("pixel_values", "image_grid_thw"):
                inputs[name] = tensor.repeat(rows, 1)
            else:
                inputs[name] = torch.cat([pad(tensor[:, :n], (self.tokens - n, 0)) for n in self.row_lengths(rows)])
        return inputs

    def text_batch(self, device: torch.device, rows: int) -> Batch:
        """Different rows without images, padded on the left."""
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.text_config["vocab_size"] // 2, (rows, self.tokens), generator=generator)
        is_real = torch.arange(self.tokens, 0, -1) <= torch.tensor(self.row_lengths(rows))[:, None]
        return {"input_ids": ids.to(device), "attention_mask": is_real.long().to(device)}


class TextSubject(Subject):
    """A model without a vision encoder. Its only batch is `text_batch`."""

    @property
    def text_config(self) -> Description:
        return self.description

    def size_with(self, inputs: str) -> str:
        layers, vocabulary = self.text_config["num_hidden_layers"], self.text_config["vocab_size"]
        return f"{self.label}, {layers} layers, vocabulary {vocabulary}; {inputs}; {dtype_name(self.dtype)}"

    def _class_and_config(self) -> tuple[Any, Any]:
        transformers = require("transformers")
        return transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(**self.description)


def new_sample(config: Any, tokens: int, grids: list[list[int]], generator: torch.Generator) -> Batch:
    """An image for each grid, and then labelled text up to `tokens`."""
    vision = config.vision_config
    patches = [height * width for _, height, width in grids]
    start = []
    for count in patches:
        image = [config.image_token_id] * (count // vision.spatial_merge_size**2)
        start += [config.vision_start_token_id, *image, config.vision_end_token_id]
    first_special = min(config.vision_start_token_id, config.image_token_id, config.video_token_id)
    ids = torch.randint(first_special, (tokens,), generator=generator)
    ids[: len(start)] = torch.tensor(start)
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    pixels = torch.randn(sum(patches), width, generator=generator)
    images = {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)} if grids else {}
    return {"input_ids": ids, "labels": ids.masked_fill(ids >= first_special, -100), **images}


def padded(samples: list[Batch], config: Any, side: str = "right") -> Batch:
    """To the longest sample, as the processor pads."""
    ids = pad_sequence([s["input_ids"] for s in samples], True, 0, side)
    with_images = [s for s in samples if "pixel_values" in s]
    return {
        "input_ids": ids,
        "attention_mask": pad_sequence([torch.ones_like(s["input_ids"]) for s in samples], True, 0, side),
        "labels": pad_sequence([s["labels"] for s in samples], True, -100, side),
        **{key: torch.cat([s[key] for s in with_images]) for key in ("pixel_values", "image_grid_thw") if with_images},
        **token_types(ids, config.image_token_id, config.video_token_id),
    }


@dataclass(frozen=True)
class Lora:
    """Rank 16 on the seven projections of every text layer."""

    dropout: float = 0.0
    checkpointing: bool = False
    in_fp32: bool = True
    """PEFT's default, which trainers run under autocast. Otherwise the adapters have the model's dtype."""
    in_4_bits: bool = False
    """QLoRA: those projections are bitsandbytes' NF4."""

    def adapt(self, model: Any) -> Any:
        peft, targets = require("peft"), r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"
        if self.in_4_bits:
            _quantise(model, targets)
        if self.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        config = peft.LoraConfig(r=16, lora_dropout=self.dropout, target_modules=targets)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=self.in_fp32)

    def autocast(self, model: Any) -> torch.autocast:
        is_half = model.dtype != torch.float32
        return torch.autocast(model.device.type, model.dtype if is_half else None, enabled=self.in_fp32 and is_half)


def _quantise(model: Any, targets: str) -> None:
    """As `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")` does while it loads."""
    if not find_spec("bitsandbytes"):
        raise Unavailable("bitsandbytes is not installed")
    layers = require("bitsandbytes.nn")
    settings = {"quant_type": "nf4", "compress_statistics": False}
    fill(model)
    for name in [name for name, _ in model.named_modules() if re.fullmatch(targets, name)]:
        plain = model.get_submodule(name)
        packed = layers.Linear4bit(plain.in_features, plain.out_features, False, model.dtype, device="meta", **settings)
        packed.weight = layers.Params4bit(plain.weight.data, module=packed, **settings).to(model.device)
        packed.bias = plain.bias
        model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # by which PEFT picks its layer


def train_step(
    model: Any, batch: Batch, implementation: Implementation, lora: Lora | None = None, backward: bool = True
) -> Tensor:
    """With the last quarter of the tokens labelled."""
    labels = batch["input_ids"].clone()
    labels[:, : -(labels.shape[1] // 4)] = -100
    with lora.autocast(model) if lora else contextlib.nullcontext():
        loss: Tensor = model(**batch, labels=labels, use_cache=False, **implementation.loss_options).loss
    del labels  # or they would count toward the backward's peak
    if backward:
        loss.backward()
    return loss


def always_token_one(scores: Tensor) -> Tensor:
    """Steers generation, so that every implementation decodes the same text and none stops early."""
    forced = torch.zeros_like(scores)
    forced[:, 1] = 1
    return forced


def float_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """A quantised weight keeps the values that it was made with."""
    return {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}


@torch.no_grad()
def fill(model: nn.Module) -> None:
    """The same weights in every process, at the speed of memory: one random block, repeated."""
    device = next(model.parameters()).device
    block = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).to(device)
    for index, (name, parameter) in enumerate(sorted(float_weights(model).items())):
        values = block.roll(index * 7919) + ("norm" in name and name.endswith("weight"))
        flat, whole = parameter.view(-1), parameter.numel() // len(block) * len(block)
        flat[:whole].view(-1, len(block)).copy_(values)
        flat[whole:].copy_(values[: len(flat) - whole])
